"""When each Prometheus will come next, so that a run that has ended can wait to be seen."""

from collections.abc import Hashable, Mapping
from itertools import pairwise

MAX_LINGER_SECONDS = 20.0  # enough for the common interval of 15 s
LATENESS_SECONDS = 1.0
_MAX_SCRAPERS = 16


def is_scrape(headers: Mapping[str, str]) -> bool:
    """The timeout header also marks the agents that scrape on Prometheus's behalf."""
    agent = headers.get("user-agent", "")
    return agent.startswith("Prometheus") or "x-prometheus-scrape-timeout-seconds" in headers


class Scrapers:
    """The server's thread notes scrapes, and any thread may ask."""

    def __init__(self) -> None:
        self._visits: dict[Hashable, tuple[float, ...]] = {}

    def note(self, scraper: Hashable, now: float, *, saw_end: bool) -> None:
        if saw_end:
            self._visits.pop(scraper, None)
        elif scraper in self._visits or len(self._visits) < _MAX_SCRAPERS:
            self._visits[scraper] = (*self._visits.get(scraper, ())[-2:], now)

    def expected(self, now: float, deadline: float) -> bool:
        """Whether one that has not seen the end may still come before `deadline`."""
        for visits in list(self._visits.values()):
            # The longer of two gaps, since a pair of replicas can look like one scraper.
            interval = max((b - a for a, b in pairwise(visits)), default=None)
            earliest = visits[-1] + (interval or 0)
            latest = visits[-1] + (interval or MAX_LINGER_SECONDS) + LATENESS_SECONDS
            if earliest <= deadline and now < min(latest, deadline):
                return True
        return False
