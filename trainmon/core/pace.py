"""How long a step will take, judged from the steps so far."""

import statistics

HORIZONS = (1, 1 / 2, 1 / 4, 1 / 8, 1 / 16)
MAX_MARKS = 256


class Pace:
    """The step times since warm-up, as the time elapsed at evenly spaced steps.

    The marks are thinned as the run grows, so memory is constant, and they do not depend on how
    the steps were grouped into calls.
    """

    def __init__(self) -> None:
        self.steps = 0
        self.seconds = 0.0
        self._warm_up_steps = 0
        self._warm_up_seconds = 0.0
        self._marks = [0.0]
        self._stride = 1

    @property
    def warm(self) -> bool:
        steps, seconds = self._warm_up_steps, self._warm_up_seconds
        return seconds >= 30 or (seconds >= 10 and steps >= 10)

    def add(self, durations: list[float]) -> None:
        start = 0
        while start < len(durations) and not self.warm:
            self._warm_up_steps += 1
            self._warm_up_seconds += durations[start]
            start += 1
        while stretch := durations[start : start + self._stride - self.steps % self._stride]:
            start += len(stretch)
            self.steps += len(stretch)
            self.seconds += sum(stretch)
            if self.steps % self._stride == 0:
                self._marks.append(self.seconds)
            if len(self._marks) > MAX_MARKS:
                self._marks = self._marks[::2]
                self._stride *= 2

    def predict(self) -> tuple[float, float, float]:
        """The mean time of the steps to come: low, likeliest and high."""
        paces = [self._over_last(share) for share in HORIZONS]
        return min(paces), statistics.median(paces), max(paces)

    def _over_last(self, share: float) -> float:
        mark = int(self.steps * (1 - share)) // self._stride
        return (self.seconds - self._marks[mark]) / (self.steps - mark * self._stride)
