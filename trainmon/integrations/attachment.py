"""What both callbacks need: a recorder for each call of train() or fit(), and more hooks."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

from trainmon.loop.framework import FrameworkSession
from trainmon.loop.settings import check_callbacks, read_settings
from trainmon.recorder import Recorder


class _FrameworkRecorder(Recorder):
    _loop_type = FrameworkSession
    _loop: FrameworkSession


class _Hook(partial[Any]):
    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the framework, such as one for a loader's worker, gets the plain method."""
        return partial, self.args


class Attachment:
    """trainmon inside a framework's loop, from `attach` to `detach`. It may be attached again."""

    def __init__(self, framework: str, settings: Mapping[str, Any], **callbacks: object) -> None:
        for name in settings.keys() & callbacks.keys():
            raise TypeError(f"TrainmonCallback takes no {name!r}: the framework does that itself")
        check_callbacks(log=settings.get("log"))
        checked = read_settings(**{k: v for k, v in settings.items() if k not in ("log", "clock")})
        self._framework = framework
        # The framework has a progress bar of its own.
        self._settings = {**settings, **callbacks, "progress": bool(checked.progress)}
        self._recorder: _FrameworkRecorder | None = None
        self._undo: ExitStack | None = None

    def __getstate__(self) -> dict[str, Any]:
        """A copy for another process starts with no run."""
        return {**vars(self), "_recorder": None, "_undo": None}

    @property
    def recorder(self) -> _FrameworkRecorder:
        """Of the run under way, or else the last one, or else the first to come."""
        self._recorder = self._recorder or _FrameworkRecorder(**self._settings)
        return self._recorder

    @property
    def session(self) -> FrameworkSession:
        return self.recorder._loop

    @property
    def is_attached(self) -> bool:
        return self._undo is not None

    def attach(self) -> None:
        self.detach(RuntimeError("training began again"))
        if self.recorder.status().phase == "ended":
            self._recorder = None
        undo = ExitStack()
        undo.enter_context(self.recorder)
        self._undo = undo

    def detach(self, error: BaseException | None = None) -> None:
        """Undoes every change to the framework, and ends the run."""
        undo, self._undo = self._undo, None
        if undo:
            undo.__exit__(type(error) if error else None, error, None)

    def on_detach(self, undo: Callable[[], object]) -> None:
        assert self._undo
        self._undo.callback(undo)

    def wrap(self, owner: object, name: str, wrapper: Callable[..., object]) -> None:
        """Until the run ends, `owner.name(...)` calls `wrapper(plain_method, ...)`."""
        plain = self.need(owner, name)
        if name in vars(owner):
            self.on_detach(partial(setattr, owner, name, plain))
        else:
            self.on_detach(partial(delattr, owner, name))
        setattr(owner, name, _Hook(wrapper, plain))

    def need(self, owner: object, name: str) -> Any:
        """A part of the framework that is no public interface."""
        if not hasattr(owner, name):
            raise RuntimeError(
                f"TrainmonCallback needs {type(owner).__name__}.{name}, which {self._framework} "
                "does not have. Upgrade trainmon, or use a version that docs/frameworks.md lists"
            )
        return getattr(owner, name)
