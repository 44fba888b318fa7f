"""Where the loop is in its data, and how many steps its plan comes to."""

import copy
import math
from dataclasses import dataclass

from trainmon.core.state import Place


@dataclass(slots=True)
class Position:
    """The fast path writes `step`, `batches` and `batches_at_step` with no lock."""

    total_steps: int | None
    total_epochs: int | None
    step: int = 0
    epoch: int = 0
    batches: int = 0  # handed to the loop in this epoch, or skipped on a resume
    batches_at_step: int = 0
    pass_ended: bool = False  # so the epoch is over, but for the rest of the loop's body
    declared_batches: int | None = None
    observed_batches: int | None = None
    accumulation: int | None = None  # batches in a step, where a framework says so
    world_size: int = 1
    _anchor_step: int = 0
    _anchor_batches: int = 0
    _measured_epochs: int = 0
    _measured_steps: int = 0

    @property
    def plan_met(self) -> bool:
        return (self.total_steps is not None and self.step >= self.total_steps) or (
            self.total_epochs is not None and self.epoch >= self.total_epochs
        )

    @property
    def epoch_batches(self) -> int | None:
        """`len()` is only a hint, until a whole pass has been seen."""
        return self.observed_batches or self.declared_batches

    def finish_epoch(self) -> None:
        if self.step > self._anchor_step and not self._anchor_batches:
            self._measured_epochs += 1
            self._measured_steps += self.step - self._anchor_step
        self.epoch += 1
        self.batches = self.batches_at_step = self._anchor_batches = 0
        self._anchor_step = self.step
        self.pass_ended = False

    def steps_per_epoch(self) -> float | None:
        if self._measured_epochs:
            return self._measured_steps / self._measured_epochs
        if self.epoch_batches and self.accumulation:  # the batches left over make a step too
            return math.ceil(self.epoch_batches / self.accumulation)
        batches_per_step = self._batches_per_step()
        if not (self.epoch_batches and batches_per_step):
            return None
        return max(self.epoch_batches, self.batches_at_step) / batches_per_step

    def planned_steps(self) -> int | None:
        plans = (self.total_steps, self._steps_in_planned_epochs())
        return min((plan for plan in plans if plan is not None), default=None)

    def adapt(self, declared_batches: int | None, world_size: int) -> None:
        """Fits a resumed position to the loader and the ranks that it finds."""
        old, new = self.declared_batches, declared_batches
        scale = new / old if old and new else self.world_size / world_size
        if scale != 1:
            if world_size != self.world_size:
                self.batches = self.batches_at_step = int(self.batches * scale)
            self.distrust_epoch()
            self._measured_epochs = self._measured_steps = 0
            self.observed_batches = None
        self.world_size = world_size

    def distrust_epoch(self) -> None:
        """The epoch under way will not show how many steps an epoch has."""
        self._anchor_step, self._anchor_batches = self.step, self.batches

    def place(self) -> Place:
        """Where a resume would carry on."""
        at = copy.copy(self)
        if at.pass_ended:
            at.finish_epoch()
        return Place(
            step=at.step,
            epoch=at.epoch,
            batches=at.batches_at_step,
            anchor_step=at._anchor_step,
            anchor_batches=at._anchor_batches,
            declared_batches=at.declared_batches,
            observed_batches=at.observed_batches,
            measured_epochs=at._measured_epochs,
            measured_steps=at._measured_steps,
            world_size=at.world_size,
        )

    def move_to(self, place: Place) -> None:
        self.step, self.epoch = place.step, place.epoch
        self.batches = self.batches_at_step = place.batches
        self._anchor_step, self._anchor_batches = place.anchor_step, place.anchor_batches
        self.declared_batches = place.declared_batches
        self.observed_batches = place.observed_batches
        self._measured_epochs, self._measured_steps = place.measured_epochs, place.measured_steps
        self.world_size = place.world_size

    def follow(self, epoch: int, batches: int) -> None:
        """Goes where a framework has resumed, which need not be where the checkpoint was."""
        if (epoch, batches) != (self.epoch, self.batches):
            self.epoch, self._anchor_step = epoch, self.step
            self.batches = self.batches_at_step = self._anchor_batches = batches

    def _batches_per_step(self) -> float | None:
        if self.accumulation:
            return self.accumulation
        steps = self.step - self._anchor_step
        batches = self.batches_at_step - self._anchor_batches
        return batches / steps if steps > 0 and batches > 0 else None

    def _steps_in_planned_epochs(self) -> int | None:
        if self.total_epochs is None:
            return None
        if self.epoch >= self.total_epochs:
            return self.step
        per_epoch = self.steps_per_epoch()
        if per_epoch is None:
            return None
        done = (
            self.step - self._anchor_step + self._anchor_batches / (self._batches_per_step() or 1)
        )
        left_in_epoch = 0 if self.pass_ended else max(0.0, per_epoch - done)
        return self.step + round(left_in_epoch + (self.total_epochs - self.epoch - 1) * per_epoch)
