"""The Slurm job that this process belongs to: when it ends, and how to run it again."""

import logging
import os
import re
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from subprocess import DEVNULL, PIPE, Popen, SubprocessError

from trainmon.runtime.distributed.peers import Peers
from trainmon.runtime.inputs import variable
from trainmon.runtime.once import Once

logger = logging.getLogger("trainmon")

ANSWER_SECONDS = 20.0
HOLD_UP_SECONDS = 2.0  # the longest that entering, leaving or a fork waits for Slurm
_SHORTEST_PAUSE_SECONDS = 30.0
_LONGEST_PAUSE_SECONDS = 600.0

_Limits = Sequence[float | None]  # the end and the grace period

# A loader's worker that was forked while a command starts would inherit its pipes, and the answer
# would not end until that worker did. So a fork waits for this lock.
_starting = threading.RLock()


class SlurmJob:
    def __init__(self, job_id: str, end_timestamp: float | None = None) -> None:
        self.id = job_id
        self.label = job_id  # for a task of an array, ARRAY_TASK once squeue has answered
        self.end_timestamp = end_timestamp  # None while unknown, and for a job without a limit
        self.grace_seconds: float | None = None  # from SIGTERM to SIGKILL

    @classmethod
    def from_environment(cls) -> "SlurmJob | None":
        """None outside Slurm."""
        job_id = variable("SLURM_JOB_ID")
        if not job_id:
            return None
        # A job inherits SLURM_ARRAY_* from a task that submits it, so they count only where the
        # plain id is the array's own, and would mean every task.
        if variable("SLURM_ARRAY_JOB_ID") == job_id:
            job_id += "_" + (variable("SLURM_ARRAY_TASK_ID") or "")
        # An end that has passed was inherited, or is from before the job was extended.
        end = variable("SLURM_JOB_END_TIME") or ""
        return cls(job_id, float(end) if end.isdecimal() and int(end) > time.time() else None)

    @contextmanager
    def watching(
        self, on_change: Callable[[], object], peers: Peers | None = None
    ) -> Iterator[None]:
        """Keeps the end and the grace period current, on a thread that also calls `on_change`.

        Enter it on every rank. Rank 0 alone asks Slurm, and the others follow it.
        """
        learn, client, asked = partial(self._learn, on_change), _Client(), threading.Event()
        thread = threading.Thread(
            target=self._watch, args=(client, learn, asked), name="trainmon-slurm", daemon=True
        )
        try:
            if peers and peers.rank > 0:
                learn((None, None))
            else:
                thread.start()
                if self.end_timestamp:  # a stale one from the environment must not stop the run
                    asked.wait(HOLD_UP_SECONDS)
            if peers:
                peers.relay(lambda: (self.end_timestamp, self.grace_seconds), learn)
            yield
        finally:
            client.close()
            if thread.is_alive():
                thread.join(HOLD_UP_SECONDS)

    def requeue(self) -> bool:
        """Puts the job back in the queue, unless somebody else has decided its fate.

        Slurm then sends SIGTERM to the whole job at once, so call this last.
        """
        client = _Client()
        try:
            if not self._may_requeue(client):
                logger.info(
                    "Slurm job %s was cancelled or is requeued already: leaving it", self.id
                )
                return False
            logger.info("requeueing Slurm job %s", self.id)
            client.run("scontrol", "requeue", self.id)
        except (OSError, SubprocessError, ValueError) as error:
            logger.warning("could not requeue Slurm job %s, so submit it again: %s", self.id, error)
            return False
        return True

    def _may_requeue(self, client: "_Client") -> bool:
        # Slurm would requeue even a cancelled job. Whatever ends a job, it shows as COMPLETING
        # until its processes are gone, so the cause has to be read from other fields.
        state, end, preempted, reason = self._ask(
            client, "State", "EndTime", "PreemptTime", "Reason"
        )
        return state == "RUNNING" or reason == "TimeLimit" or (end.isdecimal() and end == preempted)

    def _learn(self, on_change: Callable[[], object], limits: _Limits) -> None:
        if tuple(limits) != (self.end_timestamp, self.grace_seconds):
            self.end_timestamp, self.grace_seconds = limits
            on_change()

    def _watch(
        self, client: "_Client", learn: Callable[[_Limits], None], asked: threading.Event
    ) -> None:
        warn = Once()
        while True:
            try:
                learn((self._ask_for_end(client), self.grace_seconds))
                asked.set()
                if self.grace_seconds is None:
                    config = client.run("scontrol", "show", "config")
                    if kill_wait := re.search(r"^KillWait\s*=\s*(\d+)", config, re.MULTILINE):
                        learn((self.end_timestamp, float(kill_wait[1])))
            except Exception as error:
                if not client.closed.is_set():
                    advice = "set time_limit if this lasts"
                    warn(f"could not ask Slurm about job {self.id}; {advice}: {error}")
                asked.set()
            left = None if self.end_timestamp is None else self.end_timestamp - time.time()
            if client.closed.wait(pause_seconds(left)):
                return

    def _ask_for_end(self, client: "_Client") -> float | None:
        end, *label = self._ask(client, "EndTime", "JobArrayID")
        if not (end.isdecimal() or end in ("NONE", "N/A", "Unknown")):
            raise SubprocessError(f"squeue gave {end!r} as the end")
        self.label = label[0] if label and "_" in label[0] else self.id
        return float(end) if end.isdecimal() else None

    def _ask(self, client: "_Client", *fields: str) -> list[str]:
        columns = ",".join(f"{field}:40" for field in fields)
        answer = client.run("squeue", "--noheader", f"--jobs={self.id}", f"--Format={columns}")
        if not answer.strip():
            raise SubprocessError("squeue does not list it")
        line = answer.strip().splitlines()[0]  # a heterogeneous job has one for each part
        return line.strip().split(maxsplit=len(fields) - 1)


def pause_seconds(seconds_left: float | None) -> float:
    """How long to leave the controller alone: a whole cluster shares it."""
    if seconds_left is None:
        return _LONGEST_PAUSE_SECONDS
    return min(max(seconds_left / 4, _SHORTEST_PAUSE_SECONDS), _LONGEST_PAUSE_SECONDS)


class _Client:
    """Runs Slurm's commands, one at a time. `close()`, from any thread, ends the one under way."""

    def __init__(self) -> None:
        self.closed = threading.Event()
        self._process: Popen[str] | None = None

    def run(self, *command: str) -> str:
        # People keep filters such as SQUEUE_STATES in their shell, and jobs inherit them.
        environment = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("SQUEUE_", "SCONTROL_", "SLURM_CLUSTERS"))
        }
        with _starting:
            process = self._process = Popen(
                command,
                env=environment | {"SLURM_TIME_FORMAT": "%s"},
                stdin=DEVNULL,
                stdout=PIPE,
                stderr=PIPE,
                errors="replace",
                start_new_session=True,  # sites wrap these commands in scripts: end the whole group
            )
        with process:
            try:
                if self.closed.is_set():
                    self._kill()
                output, complaint = process.communicate(timeout=ANSWER_SECONDS)
            finally:
                self._kill()
        if process.returncode:
            raise SubprocessError(
                f"{command[0]} exited with {process.returncode}: {complaint.strip()}"
            )
        return output

    def close(self) -> None:
        self.closed.set()
        self._kill()

    def _kill(self) -> None:
        if self._process and self._process.returncode is None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)


def _after_fork() -> None:
    with suppress(RuntimeError):  # the wait ran out
        _starting.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=lambda: _starting.acquire(timeout=HOLD_UP_SECONDS),
        after_in_parent=_after_fork,
        after_in_child=_after_fork,
    )
