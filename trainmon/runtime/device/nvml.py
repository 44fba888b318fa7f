"""A card's health, by NVIDIA's management library. Each figure that it refuses is absent."""

from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import Any

import pynvml  # type: ignore[import-untyped]

from trainmon.core.device import DeviceHealth, ThrottleReason

_THROTTLE_BITS: dict[ThrottleReason, int] = {
    "sw_power_cap": pynvml.nvmlClocksEventReasonSwPowerCap,
    "sw_thermal_slowdown": pynvml.nvmlClocksEventReasonSwThermalSlowdown,
    "hw_slowdown": pynvml.nvmlClocksEventReasonHwSlowdown,
    "hw_thermal_slowdown": pynvml.nvmlClocksEventReasonHwThermalSlowdown,
    "hw_power_brake_slowdown": pynvml.nvmlClocksEventReasonHwPowerBrakeSlowdown,
}


class Card:
    """A call may block for as long as the driver likes, so keep `read` off the training thread.

    NVML is left initialised, as torch leaves it: a shutdown could hang the exit.
    """

    def __init__(self, uuid: str | None) -> None:
        self._uuid = uuid

    def read(self) -> DeviceHealth:
        if (card := self._handle) is None:
            return DeviceHealth()
        sensor, cores = pynvml.NVML_TEMPERATURE_GPU, pynvml.NVML_CLOCK_SM
        bits = _first(
            lambda: pynvml.nvmlDeviceGetCurrentClocksEventReasons(card),
            lambda: pynvml.nvmlDeviceGetCurrentClocksThrottleReasons(card),  # older drivers
        )
        reasons = tuple(name for name, bit in _THROTTLE_BITS.items() if bit & (bits or 0))
        return DeviceHealth(
            utilization_ratio=_first(lambda: pynvml.nvmlDeviceGetUtilizationRates(card).gpu / 100),
            power_watts=_first(lambda: pynvml.nvmlDeviceGetPowerUsage(card) / 1000),
            temperature_celsius=_first(
                lambda: float(pynvml.nvmlDeviceGetTemperatureV(card, sensor)),
                lambda: float(pynvml.nvmlDeviceGetTemperature(card, sensor)),
            ),
            clock_ratio=_first(
                lambda: (
                    pynvml.nvmlDeviceGetClockInfo(card, cores)
                    / pynvml.nvmlDeviceGetMaxClockInfo(card, cores)
                )
            ),
            throttle_reasons=None if bits is None else reasons,
        )

    @cached_property
    def _handle(self) -> Any:
        """Not by CUDA's index, which follows CUDA_VISIBLE_DEVICES and an order of its own."""
        with suppress(Exception):
            pynvml.nvmlInit()
            by_uuid = pynvml.nvmlDeviceGetHandleByUUID
            if self._uuid:
                return _first(
                    lambda: by_uuid(f"GPU-{self._uuid}"),
                    # A slice has the power, the heat and the clock of its card.
                    lambda: pynvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(
                        by_uuid(f"MIG-{self._uuid}")
                    ),
                )
            if pynvml.nvmlDeviceGetCount() == 1:
                return pynvml.nvmlDeviceGetHandleByIndex(0)
        return None


def _first(*ways: Callable[[], Any]) -> Any:
    """The answer of the first way that this card, driver and binding all support."""
    for way in ways:
        with suppress(Exception):
            return way()
    return None
