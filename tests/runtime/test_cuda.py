from unittest.mock import Mock

import pytest
import torch

from trainmon import Recorder
from trainmon.runtime.cuda import peak_flops


@pytest.mark.parametrize(
    ("name", "peak"),
    [
        ("NVIDIA A100-SXM4-80GB", 312e12),
        ("NVIDIA H100 80GB HBM3", 989e12),
        ("NVIDIA H100 PCIe", 756e12),
        ("NVIDIA H200", 989e12),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", None),
        ("NVIDIA RTX A1000 Laptop GPU", None),
        ("Tesla T4", None),
    ],
)
def test_a_peak_is_known_or_absent(name, peak):
    assert peak_flops(name) == peak


@pytest.mark.parametrize(
    ("broken", "memory", "mfu"),
    [
        ("nothing", 5, 0.5),
        ("memory_stats_as_nested_dict", None, 0.5),
        ("get_device_name", 5, None),
        ("current_device", None, None),
    ],
)
def test_a_figure_that_raises_is_absent(monkeypatch, clock, broken, memory, mfu):
    books = {"all": {"current": 5}}
    for name, result in {
        "is_initialized": True,
        "current_device": 0,
        "get_device_name": "NVIDIA A100",
        "memory_stats_as_nested_dict": {"allocated_bytes": books, "reserved_bytes": books},
    }.items():
        error = RuntimeError("not supported") if name == broken else None
        monkeypatch.setattr(torch.cuda, name, Mock(return_value=result, side_effect=error))
    with Recorder(clock=clock, serve=False, log_every="1 step", flops_per_token=156e12) as rec:
        for _ in range(2):
            clock.advance(1)
            rec.step(tokens=1)
        status = rec.status()
    assert (status.step, status.device_allocated_bytes, status.mfu_ratio) == (2, memory, mfu)
