"""What both callbacks need: a recorder for each call of train() or fit(), and more hooks."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from functools import cached_property, partial
from typing import Any, Generic, Protocol, TypeVar

from trainmon.integrations.safeguard import Safeguard
from trainmon.loop.framework import FrameworkSession
from trainmon.loop.settings import check_callbacks, read_settings
from trainmon.recorder import Recorder
from trainmon.runtime import process
from trainmon.runtime.distributed.peers import RanksLostError

Method = Callable[..., Any]
_FUNCTIONS = ("log", "clock")  # among the settings


class Driver(Protocol):
    """Works one framework for one run. It alone holds the trainer, and is dropped at the end."""

    def save(self) -> None: ...

    def evaluate(self) -> Mapping[str, float]: ...


D = TypeVar("D", bound=Driver)


class _FrameworkRecorder(Recorder):
    _loop_type = FrameworkSession
    _loop: FrameworkSession
    stop_signal = 0  # its number, once the ranks have agreed on it

    @cached_property
    def _safeguard(self) -> Safeguard:
        return Safeguard(self._run, self._loop, self._guard)

    def allow_unsaved_completion(self) -> None:
        self._run.control.allow_unsaved_completion()

    def agree_on_signal(self) -> None:
        """It may have reached one rank only, and all have to leave the script, or none."""
        run = self._run
        if run.control.stop_reason == "signal":
            with suppress(RanksLostError):
                own = run.signals.received or 0
                [self.stop_signal] = run.peers.maximum("name the signal", [own])


class _Hook(partial[Any]):
    owner: object
    name: str

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the framework, such as one for a loader's worker, gets the plain method."""
        [plain] = self.args
        # Pickle would look a method up by its `__name__`, which a decorator may have changed.
        is_method = getattr(plain, "__self__", None) is self.owner
        return (getattr, (self.owner, self.name)) if is_method else (partial, (plain,))


class Attachment(Generic[D]):
    """trainmon inside a framework's loop, from `attach` to `detach`. It may be attached again."""

    def __init__(self, framework: str, resume_line: str, settings: Mapping[str, Any]) -> None:
        for name in sorted(settings.keys() & {"state", "checkpoints"}):
            raise TypeError(
                f"TrainmonCallback takes no {name!r}: the framework writes its own checkpoints. "
                f"To resume from this run's newest, call {resume_line}"
            )
        for name in settings.keys() & {"save", "evaluate"}:
            raise TypeError(f"TrainmonCallback takes no {name!r}: the framework does that itself")
        check_callbacks(log=settings.get("log"))
        checked = read_settings(**{k: v for k, v in settings.items() if k not in _FUNCTIONS})
        if checked.on_divergence == "rollback":
            raise ValueError(
                "on_divergence: TrainmonCallback can't roll back, as the framework loads a "
                "checkpoint only when training begins. Use 'stop', and go on from the good "
                f"checkpoint with {resume_line}"
            )
        self._framework, self._resume_line = framework, resume_line
        self.name = checked.name or process.script_name()
        # The framework has a progress bar of its own.
        self._settings = {**settings, "progress": bool(checked.progress)}
        self._recorder: _FrameworkRecorder | None = None
        self._undo = ExitStack()
        self.driver: D | None = None
        self.is_unasked = False  # `trainmon run` has added the callback to a script

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has no run. One made during a run will never train, so it needs no functions."""
        left_out = _FUNCTIONS if self.driver else ()
        settings = {k: v for k, v in self._settings.items() if k not in left_out}
        return Attachment, (self._framework, self._resume_line, settings)

    @property
    def recorder(self) -> _FrameworkRecorder:
        """Of the run under way, or else the last one, or else the first to come."""
        self._recorder = self._recorder or _FrameworkRecorder(
            save=self._save, evaluate=self._evaluate, **self._settings
        )
        return self._recorder

    @property
    def session(self) -> FrameworkSession:
        return self.recorder._loop

    @property
    def safeguard(self) -> Safeguard:
        return self.recorder._safeguard

    def attach(self, make_driver: Callable[[], D]) -> None:
        self.detach(RuntimeError("training began again"))
        if self.recorder.status().phase == "ended":
            self._recorder = None
        self._undo.enter_context(self.recorder)
        if self.is_unasked:  # a script that never saves may have a model that can't be saved
            self.recorder.allow_unsaved_completion()
        try:
            self.driver = make_driver()
        except BaseException as error:
            self.detach(error)
            raise

    def detach(self, error: BaseException | None = None) -> None:
        """Undoes every change to the framework, and ends the run."""
        if self.is_unasked and self.driver and not error:
            self.on_detach(self.recorder.agree_on_signal)
        try:
            self._undo.__exit__(type(error) if error else None, error, None)
        finally:
            self.driver = None

    def on_detach(self, undo: Callable[[], object]) -> None:
        self._undo.callback(undo)

    def wrap(self, owner: object, name: str, wrapper: Method) -> None:
        """Until the run ends, `owner.name(...)` calls `wrapper(plain_method, ...)`."""
        hook = _Hook(wrapper, self.need(owner, name))
        hook.owner, hook.name = owner, name
        self.replace(owner, name, hook)

    def replace(self, owner: object, name: str, value: object) -> None:
        """Sets an attribute until the run ends."""
        if name in vars(owner):
            self.on_detach(partial(setattr, owner, name, getattr(owner, name)))
        else:
            self.on_detach(partial(delattr, owner, name))
        setattr(owner, name, value)

    def need(self, owner: object, name: str) -> Any:
        """A part of the framework that is no public interface."""
        if not hasattr(owner, name):
            raise self.lack_of(f"{type(owner).__name__}.{name}")
        return getattr(owner, name)

    def lack_of(self, part: str) -> RuntimeError:
        """A version that is too old never gets here, so this one is newer than trainmon."""
        return RuntimeError(
            f"TrainmonCallback needs {part}, which {self._framework} "
            "does not have. Upgrade trainmon, or use a version that docs/frameworks.md lists"
        )

    def _save(self, step: int) -> None:
        assert self.driver
        self.driver.save()

    def _evaluate(self, step: int) -> Mapping[str, float]:
        assert self.driver
        return self.driver.evaluate()
