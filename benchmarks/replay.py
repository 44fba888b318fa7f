"""Replays the step times of real runs through the rule for `slowed`, and says where it opens.

Usage: python -m benchmarks.replay FOLDER...   (of traces in the format of benchmarks/eta.py)
"""

import json
import math
import sys
from collections.abc import Iterator
from pathlib import Path

from trainmon.diagnosis.rule import Rule
from trainmon.diagnosis.stretch import Stretch


def slowdowns(trace: dict) -> Iterator[str]:
    rule, step = Rule(), 0
    for kind, steps, seconds in trace["events"]:
        while kind == "train" and steps:
            pace = seconds / steps
            wanted = math.ceil(rule.seconds_to_next_block / pace) if pace else steps
            taken, was_open = min(max(wanted, 1), steps), rule.slowed
            rule.add(Stretch(steps=taken, seconds=taken * pace))
            step, steps, seconds = step + taken, steps - taken, seconds - taken * pace
            if (spell := rule.slowed) and not was_open:
                yield f"{spell.now.pace / spell.usual.pace:.2f} times as long at step {step}"


if __name__ == "__main__":
    for path in sorted(path for folder in sys.argv[1:] for path in Path(folder).glob("*.json")):
        print(f"{path.stem}: {'; '.join(slowdowns(json.loads(path.read_text()))) or 'quiet'}")
