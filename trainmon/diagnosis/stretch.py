"""What some consecutive steps took, and what went on meanwhile."""

from collections.abc import Iterable
from typing import NamedTuple


class Stretch(NamedTuple):
    """Every field is a sum, so that stretches add up."""

    steps: float = 0
    seconds: float = 0.0
    waited_seconds: float = 0.0  # for data, while any GPU had nothing to do
    samples: float = 0
    steps_with_samples: float = 0
    tokens: float = 0
    steps_with_tokens: float = 0

    opening_seconds: float = 0.0  # of the wait, for the first batch of a pass
    stalled_seconds: float = 0.0  # in single steps that took far longer than the others
    gc_seconds: float = 0.0
    compile_seconds: float = 0.0
    compiles: float = 0
    queued_seconds: float = 0.0  # ready to run, with no core free
    allocator_retries: float = 0
    worker_looks: float = 0  # at the state of one loader worker
    busy_worker_looks: float = 0

    # What held at the end of some steps, counted once for each of them.
    lag_seconds: float = 0.0  # of the slowest rank
    uncompiled_steps: float = 0  # after torch.compile gave up
    throttled_steps: float = 0
    saving_steps: float = 0  # with a save in the background
    spare_bytes: float = 0  # of host memory
    held_bytes: float = 0  # by this process and its workers

    @property
    def pace(self) -> float:
        return self.seconds / self.steps

    def load_over(self, usual: "Stretch") -> float:
        """How many times as much work each step does, or 1 where that is not known."""
        if self.steps_with_tokens and self.tokens and usual.tokens:
            return self.tokens / usual.tokens * usual.steps_with_tokens / self.steps_with_tokens
        if self.steps_with_samples and self.samples and usual.samples:
            return self.samples / usual.samples * usual.steps_with_samples / self.steps_with_samples
        return 1.0

    def per_step(self) -> "Stretch":
        return Stretch._make(value / self.steps for value in self)

    def since(self, earlier: "Stretch") -> "Stretch":
        """A counter that its owner has reset adds nothing."""
        return Stretch._make(max(0, now - then) for now, then in zip(self, earlier, strict=True))


def total(stretches: Iterable[Stretch]) -> Stretch:
    return Stretch(*map(sum, zip(*stretches, strict=True)))
