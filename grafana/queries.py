"""PromQL for a run as a whole, though Prometheus keeps the series of each of its processes apart.

After a restart, the series of the old process can outlive it by minutes. So every query keeps the
process that started last, and then drops `instance`. None needs a recording rule.
"""

from dataclasses import dataclass

LOSSES = "(?i).*loss.*"


@dataclass(frozen=True)
class Runs:
    matcher: str

    def series(self, metric: str, *matchers: str) -> str:
        return f"trainmon_{metric}{{{', '.join(filter(None, [self.matcher, *matchers]))}}}"

    def newest(self, expression: str, *by: str) -> str:
        return _of_newest(expression, self.series("start_timestamp_seconds"), by)

    def now(self, metric: str, *by: str) -> str:
        return self.newest(self.series(metric), *by)

    def rate(self, metric: str, *by: str) -> str:
        return self.newest(f"rate({self.series(metric)}[$__rate_interval])", *by)

    def increase(self, metric: str) -> str:
        """Over the dashboard's time range, and over all the processes in it."""
        return f"round(sum by (run) (increase({self.series(metric)}[$__range])))"

    def last(self, metric: str, *by: str, only: str = "") -> str:
        """Unlike `now`, it still has a value when the run has gone."""
        value = f"last_over_time({self.series(metric, only)}[$__range])"
        start = f"last_over_time({self.series('start_timestamp_seconds')}[$__range])"
        return _of_newest(value, start, by)

    def moment(self, metric: str) -> str:
        """The time at which a countdown reaches zero, in Grafana's milliseconds."""
        seconds = self.series(metric)
        return self.newest(f"1000 * (timestamp({seconds}) + {seconds})")

    def state(self) -> str:
        """One series for each run, whose label `state` is the first of these that applies."""
        reason, phase = "trainmon_stop_reason", "trainmon_phase"
        ended = self.last("phase", only=f'{phase}="ended"')  # a kill may cut the last save short
        diverged = self.last("finding", only='kind="diverged"')
        cases = [
            _as_state(f"({diverged} == 1) and on (run) {ended} == 1", "diverged"),
            _as_state(f"{self._finding('diverged')} == 1", "diverged"),
            # The second is all that the run of a release without findings has.
            _as_state(f"({self._finding('stalled')} or {self.now('stalled')}) == 1", "stalled"),
            _as_state(
                f"({self.last('stop_reason', reason)} == 1) and on (run) {ended} == 1", "$1", reason
            ),
            _as_state(f"{self._finding('save_failing')} == 1", "save_failing"),
            _as_state(f"{self.now('phase', phase)} == 1", "$1", phase),
            _as_state(self.last("run_info"), "silent"),
        ]
        return "max by (run, state) (\n" + "\nor on (run) ".join(cases) + "\n)"

    def _finding(self, kind: str) -> str:
        return self.newest(self.series("finding", f'kind="{kind}"'))


def _as_state(expression: str, state: str, source: str = "run") -> str:
    return f'label_replace({expression}, "state", "{state}", "{source}", "(.*)")'


def _of_newest(expression: str, start: str, by: tuple[str, ...]) -> str:
    labels = ", ".join(["run", *by])
    return f"max by ({labels}) ({expression} and on (run, instance) topk by (run) (1, {start}))"
