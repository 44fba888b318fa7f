"""What `trainmon profile` prints."""

from trainmon.core.intervals import plural
from trainmon.core.requests import Operator, Profile, Request

_NAME_COLUMNS = 60


def profile_lines(request: Request, profile: Profile) -> list[str]:
    steps = f"{plural(profile.steps, 'step')} after step {request.step}"
    return [
        f"profiled {steps}, on rank {profile.rank} ({profile.host}): {request.path}",
        *([profile.note] if profile.note else []),
        "To see it, open that file at https://ui.perfetto.dev",
        "",
        *(_table(profile.operators) if profile.operators else ["No operator of PyTorch ran."]),
    ]


def _table(operators: tuple[Operator, ...]) -> list[str]:
    """The names come last, so that no name can push the figures out of line."""
    device = ["DEVICE"] if operators[0].device_seconds is not None else []
    rows = [([*device, "SELF", "SHARE", "CALLS"], "OPERATOR")]
    for operator in operators:
        name, seconds = operator.name, (operator.device_seconds, operator.self_seconds)
        times = [f"{value * 1000:.2f}ms" for value in seconds if value is not None]
        shown = name if len(name) <= _NAME_COLUMNS else name[: _NAME_COLUMNS - 3] + "..."
        rows.append(([*times, f"{operator.share_ratio:.1%}", str(operator.calls)], shown))
    widths = [max(map(len, column)) for column in zip(*(cells for cells, _ in rows), strict=True)]
    return ["  ".join([*map(str.rjust, cells, widths), name]) for cells, name in rows]
