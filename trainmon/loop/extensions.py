"""The seam for what runs on the training thread between two steps, and its built-in users."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol, runtime_checkable

from trainmon.core.events import Progress
from trainmon.core.intents import Intents, of_kind
from trainmon.core.status import Status
from trainmon.loop.device import start_watch
from trainmon.loop.run import Run
from trainmon.loop.snapshot import snapshot
from trainmon.runtime import cuda
from trainmon.runtime.history.backlog import MAX_BACKLOG_BYTES

CATCH_UP_SECONDS = 2.0


class Extension(Protocol):
    def __call__(self, run: Run, intents: Intents) -> Intents | None:
        """Runs at every boundary off the fast path, before any evaluation or save.

        It gets the agreed intents of the kinds "log" and "extension", and may return its own.
        """


@runtime_checkable
class Stateful(Protocol):
    """An extension with JSON-able data that travels in the recorder's state, under its name."""

    name: str

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: Mapping[str, Any]) -> None: ...


def watch_device(run: Run, intents: Intents) -> None:
    run.read_tensors(wait=False)
    if run.device is None and (device := cuda.current_device()) is not None:
        run.peak_flops = run.peak_flops or cuda.peak_flops(cuda.device_name(device))
        run.device = device
    if watch := start_watch(run):
        watch.look()


def relieve_backlog(run: Run, intents: Intents) -> None:
    """A loop that does little but record outruns the history's heartbeat, and hogs the GIL."""
    share = run.backlog.size_bytes / MAX_BACKLOG_BYTES if run.backlog else 0.0
    if 1 / 32 < share < 1:
        run.hurry_history(CATCH_UP_SECONDS if share > 1 / 2 else 0.0)


class Log:
    def __init__(self, callback: Callable[[Status], object] | None) -> None:
        self._callback = callback

    def __call__(self, run: Run, intents: Intents) -> None:
        if not of_kind(intents, "log"):
            return
        with run.pausing("other"):
            # The default line makes do with the values that have left the GPU.
            run.read_tensors(wait=self._callback is not None or run.device is None)
            if self._callback:
                self._callback(snapshot(run))
            else:
                run.outputs.emit(Progress())
