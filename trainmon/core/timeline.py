"""Wall time, split into phases that add up."""

from trainmon.core.status import PHASES, Phase


class Timeline:
    """The loop is either training (waiting for data, or computing) or in a pause.

    Pauses and data waits are measured. Computing is the rest, so the phases add up by construction.
    The fast path writes `step_began`, `fetch_began` and the data's seconds with no lock.
    """

    def __init__(self, origin: float) -> None:
        self.origin = origin
        self.step_began = origin  # moved on by each pause, so that a step's time leaves it out
        self.fetch_began: float | None = None
        self.data_seconds = self.data_seconds_at_step = 0.0
        self.opening_seconds = 0.0  # of the data's, those for the first batch of each pass
        self.pause: Phase | None = "startup"
        # Set-up inside the `with` is start-up if batches() comes next, and a step if step() does.
        self.undecided = True
        self.marked = origin  # the latest sign of life other than a step
        self._pause_began = origin
        self._paused = dict.fromkeys(PHASES, 0.0)
        self._reported = dict.fromkeys(PHASES, 0.0)

    @property
    def phase(self) -> Phase:
        if self.pause:
            return self.pause
        if self.undecided:
            return "startup"
        return "compute" if self.fetch_began is None else "data"

    @property
    def last_progress(self) -> float:
        return max(self.step_began, self.marked)

    def switch(self, pause: Phase | None, now: float) -> float:
        """Starts a pause, or with None goes back to training. Returns how long the last lasted."""
        lasted = 0.0
        if self.pause:
            lasted = now - self._pause_began
            self._paused[self.pause] += lasted
            self.step_began += lasted
        self.pause = pause
        self._pause_began = self.marked = now
        return lasted

    def end_startup(self, now: float) -> None:
        """What came before was no step after all."""
        if self.undecided:
            self.switch(self.pause, now)
            self._paused["startup"] += now - self.step_began
            self.step_began = now
            self.undecided = False

    def backdate(self, seconds: float) -> None:
        """The first step had been under way for this long of the start-up."""
        seconds = min(seconds, self._paused["startup"])
        self._paused["startup"] -= seconds
        self._reported["startup"] = min(self._reported["startup"], self._paused["startup"])
        self.step_began -= seconds

    def end_pause_as_work(self, now: float) -> None:
        """A step has ended in a pause, which therefore was part of it."""
        self._pause_began = now
        self.switch(None, now)

    def paused_seconds(self, phase: Phase) -> float:
        return self._paused[phase]

    def after_working(self, seconds: float) -> float:
        """The time at which steps had taken this long, if no pause has ended since."""
        return self.origin + sum(self._paused.values()) + seconds

    def totals(self, now: float) -> dict[Phase, float]:
        """Seconds in each phase. None of them ever falls: Prometheus would see a restart."""
        totals = dict(self._paused)
        data_seconds, fetch_began = self.data_seconds, self.fetch_began
        totals["data"] = data_seconds + (0.0 if fetch_began is None else now - fetch_began)
        if self.pause:
            totals[self.pause] += now - self._pause_began
        # Time that has been shown in one phase stays there, even if it later proves to be work.
        totals = {phase: max(totals[phase], self._reported[phase]) for phase in PHASES}
        rest = now - self.origin - sum(totals.values())
        totals["startup" if self.undecided else "compute"] += max(0.0, rest)
        self._reported = totals
        return totals
