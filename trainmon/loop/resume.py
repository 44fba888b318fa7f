"""Carries a run from one process to the next, in the recorder's state."""

import copy

from trainmon.core.state import FORMAT_VERSION, Extras, State
from trainmon.core.status import Checkpoint
from trainmon.loop.dispatcher import Dispatcher
from trainmon.loop.extensions import Stateful
from trainmon.loop.run import Run
from trainmon.loop.snapshot import job_share
from trainmon.runtime.distributed.peers import add_known

BEFORE_SAVE_SECONDS = 0.25


def dump(run: Run, dispatcher: Dispatcher) -> State:
    # Or a kill just after the checkpoint would leave steps that no resume brings back.
    run.hurry_history(BEFORE_SAVE_SECONDS)
    extensions = {e.name: e.state_dict() for e in dispatcher.extensions if isinstance(e, Stateful)}
    with run.lock:
        run.fold()
        job, position, saves = job_share(run), run.position, run.control.saves
        return State(
            format_version=FORMAT_VERSION,
            run_id=run.id,
            place=position.place(),
            samples=add_known(run.earlier_samples, job.samples),
            tokens=add_known(run.earlier_tokens, job.tokens),
            save_seconds=saves.longest_seconds,
            save_blocked_seconds=saves.blocked_seconds,
            history=run.lifetime(),
            forecast=run.forecast.state_dict(),
            extras=Extras(
                pass_is_over=position.pass_is_over,
                batch_size=position.batch_size,
                owed=run.control.owed(),
                extensions=extensions,
                step_scalars=sorted(run.scalars.of_steps.copy()),
                process_id=run.process_id,
            ),
        )


def load(
    run: Run, dispatcher: Dispatcher, state: State, checkpoint: Checkpoint | None = None
) -> None:
    """Changes nothing unless the whole state is sound."""
    if run.steps_here or not run.position.is_between_steps:
        raise RuntimeError("load_state_dict() must come before the first batch and step")
    forecast = copy.deepcopy(run.forecast)
    try:
        forecast.load_state_dict(state.forecast)
    except ValueError as error:
        raise ValueError(f"the trainmon state is damaged at forecast: {error}") from None
    for extension in dispatcher.extensions:
        if isinstance(extension, Stateful) and extension.name in state.extras.extensions:
            extension.load_state_dict(state.extras.extensions[extension.name])
    with run.controlling() as control:
        run.id, run.forecast = state.run_id, forecast
        run.first_step, run.parent_process_id = state.place.step, state.extras.process_id
        run.scalars.of_steps.update(state.extras.step_scalars)
        run.position.move_to(state.place, state.extras)
        run.earlier_samples, run.earlier_tokens = state.samples, state.tokens
        run.resumed_from = state.history
        run.past = state.history.restarted(None, run.started_timestamp)
        checkpoint = checkpoint or Checkpoint(
            state.place.step, None, state.history.timestamp_seconds
        )
        control.record_resumed(checkpoint, state.extras.owed)
        if (seconds := state.save_seconds) is not None:
            run.learn_pause("save", seconds)
            # Room for two such saves would leave no job time for a step, ever again.
            if (deadline := run.schedule.deadline) and 2 * seconds >= deadline.limit_seconds:
                seconds = deadline.limit_seconds / 3
            control.measure_save(seconds, state.save_blocked_seconds or 0.0)
