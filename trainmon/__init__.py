"""Save, evaluate and log a training loop by wall time, and watch it over HTTP."""

import importlib

from trainmon.version import __version__

# Importing `typing` would be most of the cost of importing trainmon. Without the annotation, Jedi
# would take the imports below for dead code, and its editors would complete nothing.
TYPE_CHECKING: bool = False
if TYPE_CHECKING:
    from trainmon.core.actions import Due
    from trainmon.core.status import Status
    from trainmon.recorder import Recorder
    from trainmon.runs.public import history
    from trainmon.runtime.checkpoints import Checkpoints
    from trainmon.runtime.counting import count_batches

__all__ = ["Checkpoints", "Due", "Recorder", "Status", "__version__", "count_batches", "history"]

# Imported on first use, so that the command and every loader worker start quickly.
_HOMES = {
    "Checkpoints": "trainmon.runtime.checkpoints",
    "Due": "trainmon.core.actions",
    "Recorder": "trainmon.recorder",
    "Status": "trainmon.core.status",
    "count_batches": "trainmon.runtime.counting",
    "history": "trainmon.runs.public",
}

if not TYPE_CHECKING:  # or type checkers would accept any name

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'trainmon' has no attribute {name!r}")
        return getattr(importlib.import_module(_HOMES[name]), name)

    def __dir__() -> list[str]:
        return __all__
