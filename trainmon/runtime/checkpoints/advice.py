"""How the guard of a live run reaches a `Checkpoints`, which a script need not have told it of."""

import logging
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

logger = logging.getLogger("trainmon")


class Advice(NamedTuple):
    doubted_since: int | None = None  # the onset of what may be a divergence
    is_resumable: bool = True


Adviser = Callable[[Path], Advice]

_advisers: list[tuple[int, Adviser]] = []  # each with its run's thread, the innermost run last
_left: dict[Path, Advice] = {}  # by the run that ended last, for a save after its `with`


@contextmanager
def advising(adviser: Adviser) -> Iterator[None]:
    _left.clear()
    _advisers.append(entry := (threading.get_ident(), adviser))
    try:
        yield
    finally:
        _advisers.remove(entry)


def leave_advice(folders: Iterable[Path], advice: Advice) -> None:
    _left.update(dict.fromkeys(folders, advice))


def advice_for(folder: Path) -> Advice:
    """From this thread's run. A thread that has none saves for the only run, if there is one."""
    live = _advisers.copy()
    own = [entry for entry in live if entry[0] == threading.get_ident()]
    if own or len(live) == 1:
        return (own or live)[-1][1](folder)
    if not (advice := _left.get(folder, Advice())).is_resumable:
        logger.warning("the run was not finite at its end, so no resume will pick this checkpoint")
    return advice
