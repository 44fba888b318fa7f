"""The one way to warn of something that would otherwise be repeated for weeks."""

import logging
from collections.abc import Callable

logger = logging.getLogger("trainmon")


class Once:
    """Passes on the first warning of each kind, and drops the rest."""

    def __init__(self, warn: Callable[[str], object] = logger.warning) -> None:
        self._warn = warn
        self._kinds: set[str] = set()

    def __call__(self, text: str, kind: str = "") -> None:
        if self.is_first(kind):
            self._warn(text)

    def is_first(self, kind: str) -> bool:
        """For a caller that delivers the warning itself."""
        is_first = kind not in self._kinds
        self._kinds.add(kind)
        return is_first
