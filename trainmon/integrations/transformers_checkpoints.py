"""Goes around each of the Trainer's saves, so that a kill at any moment leaves a way to resume."""

from pathlib import Path
from typing import Any

import transformers.trainer

from trainmon.integrations.attachment import Attachment, Method
from trainmon.integrations.ownership import Claimant, newest_at, of_run
from trainmon.integrations.transformers_folder import STATE_KEY, OutputFolder

_DIVERGED = "diverged"  # a subfolder, in which neither `latest` nor the Trainer looks


class CheckpointWriter:
    def __init__(
        self, attachment: Attachment[Any], trainer: Any, trial: object, resumed: str | None
    ) -> None:
        """The run must have resumed by now, since that gives it its id."""
        self._attachment, self._session, self._trainer = attachment, attachment.session, trainer
        self._output: str = attachment.need(trainer, "_get_output_dir")(trial)
        self._folder = OutputFolder(self._output, trainer.args)
        self._diverged = OutputFolder(str(self._folder.path / _DIVERGED), trainer.args)
        self._target = self._folder  # of the save under way, or else of the last
        self._is_writing = self._has_spared = False
        self._claimant: Claimant | None = None
        self._safeguard = attachment.safeguard
        self._safeguard.begin(trainer.model)
        attachment.wrap(trainer, "_get_output_dir", self._redirect)
        attachment.wrap(trainer.callback_handler, "on_save", self._announce)
        if hasattr(transformers.trainer, "rotate_checkpoints"):
            attachment.wrap(transformers.trainer, "rotate_checkpoints", self._rotate_elsewhere)
        else:  # before 5.2
            attachment.wrap(trainer, "_rotate_checkpoints", self._rotate_elsewhere)
        steps = []
        if trainer.args.should_save:
            self._folder.mend()
            found, _ = self._folder.scan()
            self._claimant = Claimant(attachment, self._output, found, resumed)
            steps = [each.step for each in of_run(found, self._claimant.claim)]
        steps = self._session.share(steps)
        self._follow_the_best(steps)
        for needed in self._safeguard.needed:
            if needed.step in steps:
                self._safeguard.locate(needed.step, str(self._folder.checkpoint(needed.step)))
        if resumed:
            self._safeguard.locate(trainer.state.global_step, str(resumed))

    def time_save(self, plain: Method, *args: Any, **kwargs: Any) -> None:
        state, recorder, claimant = self._trainer.state, self._attachment.recorder, self._claimant
        with recorder.saving() as saving:
            self._target = self._folder if self._safeguard.is_resumable else self._diverged
            saving.path = checkpoint = self._target.checkpoint(state.global_step)
            state.stateful_callbacks[STATE_KEY] = recorder.state_dict()
            if claimant:
                state.stateful_callbacks[STATE_KEY] |= claimant.stamp()
                self._target.set_aside(checkpoint)
            self._session.on_any_rank("begin a save", False)  # no rank writes before that
            self._is_writing = True
            try:
                plain(*args, **kwargs)
            except Exception:
                self._end_save(checkpoint, has_failed=True)
                raise
            finally:
                self._is_writing = False
            self._end_save(checkpoint, has_failed=False)

    def finish(self) -> None:
        """Once the run has stopped, and before the Trainer's own clean-up."""
        spared, claimant = self._safeguard.spared, self._claimant
        if not claimant:
            return
        if spared and self._safeguard.has_stopped_the_run:
            if good := newest_at(of_run(self._folder.scan()[0], claimant.claim), spared.step):
                claimant.fall_back_to(good)
        elif self._has_spared and not spared:  # the doubt has passed since the last save
            self._rotate(claimant, self._safeguard.needed[-1].step)

    def _end_save(self, checkpoint: Path, *, has_failed: bool) -> None:
        """Nothing older is deleted until every rank has written its part."""
        has_failed = self._session.on_any_rank("write a checkpoint", has_failed)
        if not self._claimant:
            return
        self._target.settle(checkpoint, is_written=not has_failed)
        if not has_failed and self._target is self._folder:
            self._rotate(self._claimant, self._trainer.state.global_step)

    def _rotate(self, claimant: Claimant, newest_step: int) -> None:
        limit, best = self._trainer.args.save_total_limit, self._trainer.state.best_model_checkpoint
        newest, spared = self._folder.checkpoint(newest_step), self._safeguard.spared
        self._has_spared = spared is not None
        if limit and limit > 0:
            good = self._folder.checkpoint(spared.step) if spared else None
            spare = {newest.name, Path(best or newest).name}
            self._folder.rotate(limit, claimant.claim, spare, good)

    def _redirect(self, plain: Method, *args: Any, **kwargs: Any) -> Any:
        is_set_apart = self._is_writing and self._target is self._diverged
        return str(self._diverged.path) if is_set_apart else plain(*args, **kwargs)

    def _announce(self, plain: Method, args: Any, state: Any, control: Any, **kwargs: Any) -> Any:
        """Callbacks look for the checkpoint in the output folder, so they hear only of those."""
        return plain(args, state, control, **kwargs) if self._target is self._folder else control

    def _rotate_elsewhere(self, plain: Method, *, output_dir: str, **kwargs: Any) -> None:
        """The Trainer's rotation goes by file times or steps, and so may delete the newest save."""
        if output_dir not in (self._output, str(self._diverged.path)):
            plain(output_dir=output_dir, **kwargs)

    def _follow_the_best(self, own_steps: list[int]) -> None:
        """The stored path names the folder before a copy, and the Trainer spares only that path."""
        state = self._trainer.state
        is_tracked = state.best_model_checkpoint or self._trainer.args.load_best_model_at_end
        if is_tracked and state.best_global_step in own_steps:
            state.best_model_checkpoint = str(self._folder.checkpoint(state.best_global_step))
