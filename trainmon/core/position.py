"""Where the loop is in its data, and how many steps its plan comes to."""

import copy
import math
from dataclasses import dataclass
from fractions import Fraction
from typing import Literal

from trainmon.core.state import Extras, Place

Stage = Literal[
    "open",  # more batches may come
    "last_batch",  # the loop has it, by a length that can be trusted
    "drained",  # the pass has ended, and a save by the loop stands for the whole epoch
    "unfinished",  # the pass has ended, but work has followed it, and more of the body may
]


@dataclass(slots=True)
class Position:
    """The fast path writes `step`, `batches` and `batches_at_step` with no lock."""

    total_steps: int | None
    total_epochs: int | None
    step: int = 0
    epoch: int = 0
    batches: int = 0  # handed to the loop in this epoch, or skipped on a resume
    batches_at_step: int = 0
    leftover_step: int | None = None  # the last after which an epoch ended amid accumulation
    stage: Stage = "open"
    declared_batches: int | None = None
    observed_batches: int | None = None
    accumulation: int | None = None  # batches in a step, where a framework says so
    batch_size: int | None = None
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

    @property
    def closes_epoch(self) -> bool:
        """Whether the epoch's end comes before any step on further batches."""
        return self.is_drained or (self.stage == "last_batch" and self.is_between_steps)

    @property
    def has_epochs_left(self) -> bool:
        return self.total_epochs is None or self.epoch + self.closes_epoch < self.total_epochs

    @property
    def is_drained(self) -> bool:
        return self.stage in ("drained", "unfinished")

    @property
    def is_between_steps(self) -> bool:
        return self.batches == self.batches_at_step

    @property
    def carries_gradients(self) -> bool:
        """Whether a resume would begin after batches that no step has used yet."""
        is_left_over = self.stage == "drained" and not self.is_between_steps
        return is_left_over or self.leftover_step == self.step

    @property
    def stored_epoch(self) -> int:
        return self.epoch + (self.stage == "drained")

    def begin_pass(self, declared: int | None, batch_size: int | None, world_size: int) -> None:
        self.declared_batches, self.batch_size, self.world_size = declared, batch_size, world_size
        self.stage = "open"

    def forget_pass(self, before: "Position") -> None:
        """It was no training, and must not count as an epoch or a part of one."""
        self.begin_pass(before.declared_batches, before.batch_size, before.world_size)
        self.batches, self.stage = before.batches, before.stage

    def reopen_body(self) -> None:
        self.stage = "unfinished" if self.is_drained else self.stage

    def finish_epoch(self) -> None:
        if self.step > self._anchor_step and not self._anchor_batches:
            self._measured_epochs += 1
            self._measured_steps += self.step - self._anchor_step
        self.epoch += 1
        self.leftover_step = self.leftover_step if self.is_between_steps else self.step
        self.batches = self.batches_at_step = self._anchor_batches = 0
        self._anchor_step = self.step
        self.stage = "open"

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

    def adapt(self, declared: int | None, batch_size: int | None, world_size: int) -> bool:
        """Moves a resumed position to the same sample of the loader and the ranks that it finds.

        Returns whether that is sure to be exact.
        """
        scale, old = Fraction(self.world_size, world_size), self.declared_batches
        if self.batch_size and batch_size:
            scale *= Fraction(self.batch_size, batch_size)
        is_explained = True
        if old and declared and abs(old * scale - declared) >= max(Fraction(1), scale):
            # The data has changed, unless the ranks have or the old batch size is unknown.
            is_explained = old == declared
            if scale != 1 or (batch_size and not self.batch_size):
                scale = Fraction(declared, old)
        if scale == 1 and is_explained:
            return True
        batches = self.batches * scale
        self.batches = self.batches_at_step = int(batches)
        self.distrust_epoch()
        self._measured_epochs = self._measured_steps = 0
        self.observed_batches = None
        return not batches or (is_explained and batches.denominator == 1)

    def distrust_epoch(self) -> None:
        """The epoch under way will not show how many steps an epoch has."""
        self._anchor_step, self._anchor_batches = self.step, self.batches

    def rewind(self, step: int) -> None:
        """The steps go back, and the data goes on."""
        self.step, self.leftover_step = step, None
        self.distrust_epoch()

    def place(self) -> Place:
        """Where a resume would carry on."""
        at = copy.copy(self)
        if at.stage == "drained":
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

    @property
    def pass_is_over(self) -> bool:
        """Whether a resume has no batch left in the stored epoch, but the rest of its body."""
        return self.stage in ("last_batch", "unfinished") and self.is_between_steps

    def move_to(self, place: Place, extras: Extras) -> None:
        self.stage = "unfinished" if extras.pass_is_over else "open"
        self.batch_size = extras.batch_size
        self.step, self.epoch = place.step, place.epoch
        self.batches = self.batches_at_step = place.batches
        self._anchor_step, self._anchor_batches = place.anchor_step, place.anchor_batches
        self.declared_batches = place.declared_batches
        self.observed_batches = place.observed_batches
        self._measured_epochs, self._measured_steps = place.measured_epochs, place.measured_steps
        self.world_size = place.world_size

    def follow(self, epoch: int, batches: int, accumulation: int | None) -> None:
        """Goes where a framework has resumed, which need not be where the checkpoint was."""
        self.accumulation = accumulation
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
        left_in_epoch = 0 if self.stage == "drained" else max(0.0, per_epoch - done)
        return self.step + round(left_in_epoch + (self.total_epochs - self.epoch - 1) * per_epoch)
