"""What trainmon asks of CUDA. None of it starts CUDA, or makes the host wait for the device.

A figure that CUDA will not give is absent.
"""

import re
import sys
from contextlib import suppress
from typing import Any

# Dense BF16 TFLOP/s. The first match wins; an unknown device has no MFU.
_PEAK_TERAFLOPS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "A100": 312,
}


def is_started() -> bool:
    """False until the user's code has used CUDA, and in a forked child."""
    try:
        return bool(_cuda() and _cuda().is_initialized())
    except Exception:
        return False


def current_device() -> int | None:
    with suppress(Exception):
        return int(_cuda().current_device()) if is_started() else None
    return None


def fullest_device() -> int | None:
    """The one whose tensors take the most memory. A model need not be on the current device."""
    with suppress(Exception):
        held = [memory_bytes(device)[0] or 0 for device in range(_cuda().device_count())]
        return held.index(max(held)) if any(held) else None
    return None


def memory_bytes(device: int) -> tuple[int | None, int | None]:
    """Allocated and reserved, as PyTorch's allocator counts them. A pluggable one does not."""
    with suppress(Exception):
        stats = _cuda().memory_stats_as_nested_dict(device)
        return stats["allocated_bytes"]["all"]["current"], stats["reserved_bytes"]["all"]["current"]
    return None, None


def allocator_retries(device: int) -> int | None:
    with suppress(Exception):
        return int(_cuda().memory_stats_as_nested_dict(device)["num_alloc_retries"])
    return None


def device_uuid(device: int) -> str | None:
    """Without NVML's prefix. PyTorch 2.4 does not tell."""
    with suppress(Exception):
        return str(_cuda().get_device_properties(device).uuid)
    return None


def device_name(device: int) -> str:
    with suppress(Exception):
        return str(_cuda().get_device_name(device))
    return ""


def peak_flops(name: str) -> float | None:
    if "MIG" in name:  # a slice of a card
        return None
    peaks = (peak for model, peak in _PEAK_TERAFLOPS.items() if re.search(rf"{model}\b", name))
    return next((1e12 * peak for peak in peaks), None)


def is_capturing() -> bool:
    """Then an event would become part of a CUDA graph, and a query would ruin the capture."""
    return bool(_cuda().is_current_stream_capturing())


def record(device: int, reused: Any = None) -> Any:
    """An event that takes the time once the work that is queued now has been done."""
    event = reused or _cuda().Event(enable_timing=True)
    event.record(_cuda().current_stream(device))
    return event


def seconds_between(first: Any, second: Any) -> float:
    """Both events must have been reached. On two streams, they may be so in either order."""
    return max(0.0, float(first.elapsed_time(second)) / 1000)


class Download:
    """A small tensor on its way to the host, behind the work already queued."""

    def __init__(self, tensor: Any) -> None:
        self._copy = tensor.to("cpu", non_blocking=True)
        self._copied = _cuda().current_stream(tensor.device).record_event()

    def has_arrived(self) -> bool:
        return bool(self._copied.query())

    def values(self) -> list[float]:
        """Waits, if it has not arrived."""
        self._copied.synchronize()
        return [float(value) for value in self._copy.reshape(-1).tolist()]


def _cuda() -> Any:
    return getattr(sys.modules.get("torch"), "cuda", None)
