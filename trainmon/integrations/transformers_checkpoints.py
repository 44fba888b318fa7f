"""Goes around each of the Trainer's saves, so that a kill at any moment leaves a way to resume."""

from pathlib import Path
from typing import Any

import transformers.trainer

from trainmon.integrations.attachment import Attachment, Method
from trainmon.integrations.ownership import Claimant, of_run
from trainmon.integrations.transformers_folder import STATE_KEY, OutputFolder


class CheckpointWriter:
    def __init__(
        self, attachment: Attachment[Any], trainer: Any, trial: object, resumed: str | None
    ) -> None:
        """The run must have resumed by now, since that gives it its id."""
        self._attachment, self._session, self._trainer = attachment, attachment.session, trainer
        self._output: str = attachment.need(trainer, "_get_output_dir")(trial)
        self._folder = OutputFolder(self._output, trainer.args)
        self._claimant: Claimant | None = None
        attachment.wrap(transformers.trainer, "rotate_checkpoints", self._rotate_elsewhere)
        steps = []
        if trainer.args.should_save:
            self._folder.mend()
            found, _ = self._folder.scan()
            self._claimant = Claimant(attachment, self._output, found, resumed)
            steps = [each.step for each in of_run(found, self._claimant.claim)]
        self._follow_the_best(self._session.share(steps))

    def time_save(self, plain: Method, *args: Any, **kwargs: Any) -> None:
        state, recorder, claimant = self._trainer.state, self._attachment.recorder, self._claimant
        checkpoint = self._folder.checkpoint(state.global_step)
        with recorder.saving() as saving:
            saving.path = checkpoint
            state.stateful_callbacks[STATE_KEY] = recorder.state_dict()
            if claimant:
                state.stateful_callbacks[STATE_KEY] |= claimant.stamp()
                self._folder.set_aside(checkpoint)
            self._session.on_any_rank("begin a save", False)  # no rank writes before that
            try:
                plain(*args, **kwargs)
            except Exception:
                self._end_save(checkpoint, has_failed=True)
                raise
            self._end_save(checkpoint, has_failed=False)

    def _end_save(self, checkpoint: Path, *, has_failed: bool) -> None:
        """Nothing older is deleted until every rank has written its part."""
        has_failed = self._session.on_any_rank("write a checkpoint", has_failed)
        if not self._claimant:
            return
        self._folder.settle(checkpoint, is_written=not has_failed)
        limit, best = self._trainer.args.save_total_limit, self._trainer.state.best_model_checkpoint
        if not has_failed and limit and limit > 0:
            spare = {checkpoint.name, Path(best or checkpoint).name}
            self._folder.rotate(limit, self._claimant.claim, spare)

    def _rotate_elsewhere(self, plain: Method, *, output_dir: str, **kwargs: Any) -> None:
        """The Trainer's rotation goes by file times or steps, and so may delete the newest save."""
        if output_dir != self._output:
            plain(output_dir=output_dir, **kwargs)

    def _follow_the_best(self, own_steps: list[int]) -> None:
        """The stored path names the folder before a copy, and the Trainer spares only that path."""
        state = self._trainer.state
        is_tracked = state.best_model_checkpoint or self._trainer.args.load_best_model_at_end
        if is_tracked and state.best_global_step in own_steps:
            state.best_model_checkpoint = str(self._folder.checkpoint(state.best_global_step))
