"""Who watches this process: `trainmon run` by its hooks, a framework's callback, or the script."""

import atexit
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from trainmon.launcher.options import Options
from trainmon.launcher.patching import Method

if TYPE_CHECKING:
    from trainmon.launcher.session import Session


class Watch:
    """It owns the run of a plain loop, and keeps the faults of that run away from the script."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.session: Session | None = None
        # Once the hooks on torch are no longer heard, only a framework's call starts a run.
        self._watcher: Literal["hooks", "callbacks", "script"] = "hooks"
        self.has_seen_gradients = False
        self.checkpoint_folders: set[Path] = set()  # of the frameworks' calls so far
        self.before_end: Method = lambda: None
        self._is_making_recorders = self._has_made_recorders = False
        os.register_at_fork(after_in_child=self._leave_to_parent)
        # For a process that the script starts as a command.
        atexit.register(lambda: self.end(getattr(sys, "last_value", None)))

    @property
    def has_own_recorder(self) -> bool:
        return self._watcher == "script"

    def call(self, method: Method, *args: Any) -> None:
        """Passes on what a hook has seen."""
        if self._watcher == "hooks" and threading.current_thread() is threading.main_thread():
            self.attempt(method, *args)

    def attempt(self, method: Method, *args: Any) -> None:
        try:
            method(*args)
        except Exception as error:
            say(f"training goes on unwatched, after a fault: {error!r}")
            self.stand_down(RuntimeError(f"trainmon run no longer watches this process: {error!r}"))

    def start(self, step_began: float | None) -> "Session | None":
        """At the first step. A rank that can't join the others gets no run, unless it is rank 0."""
        step_seconds = 0.0 if step_began is None else time.monotonic() - step_began
        with self.making_recorders(), _libraries_first():
            from trainmon.launcher.session import Session

            self.session = Session.begin(self.options, step_seconds)
        if self.session is None:
            self.stand_down()
        return self.session

    def end(self, error: BaseException | None = None) -> None:
        self.call(self.before_end)
        if self._watcher == "hooks" and self.has_seen_gradients and not self.session:
            say("nothing was watched, as the main thread took no step with an optimizer of torch's")
        self.stand_down(error)

    def stand_down(self, error: BaseException | None = None) -> None:
        """Ends the hooks' run for good, as another may want its name and port."""
        session, self.session = self.session, None
        if self._watcher == "hooks":
            self._watcher = "callbacks"
        if session:
            self.attempt(session.end, error)

    @contextmanager
    def making_recorders(self) -> Iterator[None]:
        before, self._is_making_recorders = self._is_making_recorders, True
        self._has_made_recorders = True
        _keep_log_apart(True)
        try:
            yield
        finally:
            self._is_making_recorders = before

    def leave_alone(self) -> None:
        if not self.has_own_recorder and any(self.options):
            say("the script uses trainmon by itself, so the options of `trainmon run` are ignored")
        self._watcher = "script"
        self.stand_down()
        if self._has_made_recorders:
            _keep_log_apart(False)

    def around_recorder(self, plain: Method, *args: Any, **kwargs: Any) -> None:
        if not self._is_making_recorders:
            self.leave_alone()
        plain(*args, **kwargs)

    def around_main(self, plain: Method, *args: Any) -> None:
        try:
            plain(*args)
        except BaseException as error:
            self.end(error)
            raise
        self.end()

    def _leave_to_parent(self) -> None:
        """A child that is forked before training begins may be a rank, and watches itself."""
        self.has_seen_gradients = False
        if self.session:
            self.session = None
            self.stand_down()


def say(text: str) -> None:
    """For what comes outside a run, where trainmon's log has no handler."""
    from trainmon.runtime.terminal.text import printable

    with suppress(OSError, ValueError):
        print(f"trainmon: warning: {printable(text)}", file=sys.stderr)


@contextmanager
def _libraries_first() -> Iterator[None]:
    """Or a file beside the script, such as resource.py, would run in place of a library."""
    path, script = sys.path, getattr(sys.modules["__main__"], "__file__", None) or "."
    own = "", os.curdir, str(Path.cwd()), str(Path(script).resolve().parent)
    sys.path = sorted(path, key=own.__contains__)
    try:
        yield
    finally:
        sys.path = path


def _keep_log_apart(is_apart: bool) -> None:
    """The script's own handlers may write to stdout, or to a file that a program reads."""
    import logging

    logging.getLogger("trainmon").propagate = not is_apart
