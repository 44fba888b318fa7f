"""What a GPU says of itself. What it does not say is None."""

from dataclasses import dataclass


@dataclass(frozen=True)
class DeviceTime:
    """Sums over all the steps that were sampled in this process, on the device's own clock."""

    steps: int = 0
    seconds: float = 0.0
    starved_seconds: float = 0.0  # with nothing to do, while the host waited for data


@dataclass(frozen=True)
class DeviceHealth:
    """The latest reading."""

    utilization_ratio: float | None = None
    power_watts: float | None = None
    temperature_celsius: float | None = None
    clock_ratio: float | None = None  # of the highest clock rate
    throttle_reasons: tuple[str, ...] | None = None
    allocator_retries: int | None = None  # in this process
