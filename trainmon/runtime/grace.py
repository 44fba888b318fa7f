"""How long this process has from SIGTERM to SIGKILL."""

import os
from typing import NamedTuple

from trainmon.runtime.slurm import SlurmJob

_DEFAULT_SECONDS = 30.0  # of Slurm, Kubernetes and torchrun alike
_TORCHRUN_VARIABLE = "TORCH_ELASTIC_SHUTDOWN_TIMEOUT"


class Grace(NamedTuple):
    seconds: float
    remedy: str = "Ask for a longer one or an earlier signal, and say so with grace_period"


def grace_in_force(declared_seconds: float | None, job: SlurmJob | None) -> Grace:
    """The user's or else Slurm's, unless torchrun would kill its ranks sooner."""
    seconds = declared_seconds or (job.grace_seconds if job else None)
    if "TORCHELASTIC_RUN_ID" in os.environ:
        torchruns = _grace_of_torchrun()
        if seconds is None or torchruns.seconds < seconds:
            return torchruns
    return Grace(_DEFAULT_SECONDS if seconds is None else seconds)


def _grace_of_torchrun() -> Grace:
    import torch

    if [int(part) for part in torch.__version__.split(".")[:2]] < [2, 12]:
        return Grace(_DEFAULT_SECONDS, "That is torchrun's, and is fixed before PyTorch 2.12")
    setting = os.environ.get(_TORCHRUN_VARIABLE, "")
    seconds = float(setting) if setting.isdecimal() else _DEFAULT_SECONDS
    return Grace(seconds, f"That is torchrun's: raise {_TORCHRUN_VARIABLE}")
