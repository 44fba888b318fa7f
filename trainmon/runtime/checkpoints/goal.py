"""What makes one checkpoint better than another."""

import math
import re
from dataclasses import dataclass

_SPELLING = re.compile(r"(min|max)(?:imi[sz]e|imum)?(?:\s*[:=]|\s|$)(.*)", re.I | re.S)


@dataclass(frozen=True)
class Goal:
    name: str  # of a scalar
    is_max: bool

    @classmethod
    def parse(cls, text: object) -> "Goal":
        usage = "best takes min or max and a scalar's name, such as 'min eval_loss'"
        if not isinstance(text, str):
            raise TypeError(f"{usage}, not {text!r:.80}")
        spelled = _SPELLING.fullmatch(text.strip())
        name = (spelled[2] if spelled else text).strip()
        if not name:
            raise ValueError(f"{usage}, not {text!r}")
        if not spelled:
            raise ValueError(
                f"best={text!r} does not begin with min or max, so it is unclear whether lower or "
                f"higher is better: write {'min ' + name!r} or {'max ' + name!r}"
            )
        return cls(name, is_max=spelled[1].lower() == "max")

    def __str__(self) -> str:
        return f"{'max' if self.is_max else 'min'} {self.name}"

    def beats(self, value: float, record: float | None) -> bool:
        """A tie does not, nor does a value that is not finite."""
        if not math.isfinite(value):
            return False
        if record is None or not math.isfinite(record):
            return True
        return value > record if self.is_max else value < record
