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
        if kind not in self._kinds:
            self._kinds.add(kind)
            self._warn(text)
