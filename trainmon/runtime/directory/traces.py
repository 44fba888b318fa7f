"""The traces of profiles, which lie in the run's folder on the host of the profiled rank."""

import re
from contextlib import suppress
from datetime import datetime, timezone
from pathlib import Path

from trainmon.runtime.directory import files
from trainmon.runtime.directory.layout import TRACES, RunDirectory, names_in, written_time

KEPT = 5
_FILE_NAME = re.compile(r"profile-\d{8}-\d{6}\.\d{3}-step-\d{1,20}-rank-\d{1,10}\.json\.gz")


def write_trace(run_name: str, step: int, rank: int, data: bytes) -> Path:
    """Any rank may call this. It removes the oldest traces, and raises OSError."""
    directory = RunDirectory()
    folder = directory.folder(run_name)
    files.make_private_folder(directory.runs)  # a rank on another node may have neither yet
    files.make_private_folder(folder)
    when = datetime.now(timezone.utc).strftime("%Y%m%d-%H%M%S.%f")[:-3]  # a step may come twice
    path = folder / TRACES.replace("*", f"{when}-step-{step}-rank-{rank}")
    files.replace_durably(path, memoryview(data))
    others = [name for name in names_in(folder) if _FILE_NAME.fullmatch(name) and name != path.name]
    others.sort(key=lambda name: written_time(f"{folder}/{name}") or 0.0, reverse=True)
    for name in others[KEPT - 1 :]:
        with suppress(OSError):
            (folder / name).unlink()
    return path


def read_trace(run_name: str, file_name: str) -> bytes | None:
    """None unless it is a trace of this run. The folder also holds the token."""
    if _FILE_NAME.fullmatch(file_name):
        with suppress(OSError):
            return files.read_bytes(RunDirectory().folder(run_name) / file_name)
    return None
