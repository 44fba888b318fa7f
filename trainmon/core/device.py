"""What a GPU says of itself. What it does not say is None."""

from dataclasses import dataclass
from typing import Literal, get_args

# Those that slow a busy GPU against its owner's will, as idling or a clock setting does not.
ThrottleReason = Literal[
    "sw_power_cap",
    "sw_thermal_slowdown",
    "hw_slowdown",
    "hw_thermal_slowdown",
    "hw_power_brake_slowdown",
]
THROTTLE_REASONS: tuple[ThrottleReason, ...] = get_args(ThrottleReason)


@dataclass(frozen=True)
class DeviceTime:
    """Sums over all the steps that were timed in this process, on the device's own clock."""

    steps: int = 0
    seconds: float = 0.0
    starved_seconds: float = 0.0  # with nothing to do, while the host waited for data
    starved_ratio: float | None = None  # of about the last half minute; None unless it is timed


@dataclass(frozen=True)
class DeviceHealth:
    """The latest reading."""

    utilization_ratio: float | None = None
    power_watts: float | None = None
    temperature_celsius: float | None = None
    clock_ratio: float | None = None  # of the highest clock rate
    throttle_reasons: tuple[str, ...] | None = None
    allocator_retries: int | None = None  # in this process
