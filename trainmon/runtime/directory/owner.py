"""The process that holds a run's name, and whether it still exists."""

import os
import secrets
import socket
from dataclasses import dataclass
from pathlib import Path

from trainmon.runtime import process
from trainmon.runtime.inputs import variable


@dataclass(frozen=True)
class Owner:
    name: str  # of the run
    process_id: str  # random, and new for each recorder: what a command is addressed to
    host: str
    pid_space: str
    pid: int
    started_seconds: float | None
    job_id: str | None
    restart_count: int

    @classmethod
    def this_process(cls, name: str, job_id: str | None, process_id: str = "") -> "Owner":
        restarts = variable("SLURM_RESTART_COUNT") or ""
        return cls(
            name=name,
            process_id=process_id or secrets.token_hex(8),
            host=socket.gethostname(),
            pid_space=_pid_space(),
            pid=os.getpid(),
            started_seconds=process.started_seconds(os.getpid()),
            job_id=job_id,
            restart_count=int(restarts) if restarts.isdecimal() else 0,
        )

    @property
    def is_on_this_host(self) -> bool:
        return self.host == socket.gethostname()

    def is_alive(self) -> bool | None:
        """None where its pid means nothing: on another host, or in another container."""
        is_here = self.is_on_this_host and self.pid_space == _pid_space()
        if not is_here or self.started_seconds is None:
            return None
        started = process.started_seconds(self.pid)
        return started is not None and abs(started - self.started_seconds) < 1.5

    def is_requeue_of(self, other: "Owner") -> bool:
        is_same_job = self.job_id is not None and self.job_id == other.job_id
        return is_same_job and self.restart_count > other.restart_count


def _pid_space() -> str:
    """Tells apart the boots of one host, and containers that share its name."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot} {Path('/proc/self/ns/pid').readlink()}"
    except OSError:
        return ""
