"""What both callbacks need: a recorder for each call of train() or fit(), and more hooks."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

from trainmon.loop.hosted import Hosted
from trainmon.loop.settings import check_callbacks, read_settings
from trainmon.recorder import Recorder


class _HostedRecorder(Recorder):
    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self._passes = self.hosted = Hosted(self._run, self._conductor)


class Guest:
    """trainmon inside a framework's loop, from `arrive` to `leave`. It may come again."""

    def __init__(
        self,
        framework: str,
        settings: Mapping[str, Any],
        *,
        save: Callable[[int], object],
        evaluate: Callable[[int], object],
    ) -> None:
        for name in settings.keys() & {"save", "evaluate"}:
            raise TypeError(f"TrainmonCallback takes no {name!r}: the framework does that itself")
        check_callbacks(log=settings.get("log"))
        checked = read_settings(**{k: v for k, v in settings.items() if k not in ("log", "clock")})
        self._framework = framework
        # The framework has a progress bar of its own.
        self._settings = {**settings, "progress": bool(checked.progress)}
        self._settings.update(save=save, evaluate=evaluate)
        self._recorder: _HostedRecorder | None = None
        self._stay: ExitStack | None = None
        self._has_come = False

    def __getstate__(self) -> dict[str, Any]:
        """A copy for another process starts with no run."""
        return {**vars(self), "_recorder": None, "_stay": None, "_has_come": False}

    @property
    def recorder(self) -> _HostedRecorder:
        """Of the run under way, or else the last one, or else the first to come."""
        self._recorder = self._recorder or _HostedRecorder(**self._settings)
        return self._recorder

    @property
    def hosted(self) -> Hosted:
        return self.recorder.hosted

    @property
    def is_present(self) -> bool:
        return self._stay is not None

    def arrive(self) -> None:
        self.leave(RuntimeError("training began again"))
        if self._has_come:
            self._recorder = None
        self._has_come = True
        stay = ExitStack()
        stay.enter_context(self.recorder)
        self._stay = stay

    def resume_at(self, step: int, state: Mapping[str, Any] | None) -> None:
        if step:
            self.hosted.resume_at(step, state, self.recorder.load_state_dict)

    def leave(self, error: BaseException | None = None) -> None:
        """Undoes every change to the framework, and ends the run."""
        stay, self._stay = self._stay, None
        if stay:
            stay.__exit__(type(error) if error else None, error, None)

    def on_leaving(self, undo: Callable[[], object]) -> None:
        assert self._stay
        self._stay.callback(undo)

    def wrap(self, owner: object, name: str, wrapper: Callable[..., object]) -> None:
        """Until the run ends, `owner.name(...)` calls `wrapper(plain_method, ...)`."""
        plain = self.need(owner, name)
        if name in vars(owner):
            self.on_leaving(partial(setattr, owner, name, plain))
        else:
            self.on_leaving(partial(delattr, owner, name))
        setattr(owner, name, partial(wrapper, plain))

    def need(self, owner: object, name: str) -> Any:
        """A part of the framework that is no public interface."""
        if not hasattr(owner, name):
            raise RuntimeError(
                f"TrainmonCallback needs {type(owner).__name__}.{name}, which {self._framework} "
                "does not have. Upgrade trainmon, or use a version that docs/frameworks.md lists"
            )
        return getattr(owner, name)
