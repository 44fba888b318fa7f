"""Which of Lightning's metrics were logged anew. It shows each one until the next replaces it."""

from collections.abc import Mapping
from typing import Any

import torch


class Metrics:
    def __init__(self) -> None:
        self._seen: dict[str, torch.Tensor] = {}

    def news(self, metrics: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        before, self._seen = self._seen, scalars_among(metrics)
        news = {k: v for k, v in self._seen.items() if k not in before or _differs(v, before[k])}
        # What is logged by step and by epoch has its bare name for both. A curve takes the steps'.
        return {
            name: value
            for name, value in news.items()
            if not (f"{name}_epoch" in news and f"{name}_step" in self._seen)
        }


def scalars_among(metrics: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """Users also put things of their own among the metrics."""
    return {k: v for k, v in metrics.items() if isinstance(v, torch.Tensor) and v.numel() == 1}


def _differs(tensor: torch.Tensor, earlier: torch.Tensor) -> bool:
    """Lightning copies a value when it is logged, and hands out a new view of it at each look."""
    has_address = all(
        type(t) is torch.Tensor and (t.is_cpu or t.is_cuda or t.is_mps) for t in (tensor, earlier)
    )
    return tensor.data_ptr() != earlier.data_ptr() if has_address else tensor is not earlier
