"""Tells whether steps have slowed or wait for data, and for how many steps that has been so.

Steps are gathered into blocks, which get longer as the run ages. A spell opens once each of the
last five parts is bad, where a part is one, two, four or eight blocks. So one stall never opens it,
however long it is, while stalls that keep coming do. docs/slow.md gives the rule in words.
"""

import math
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise
from statistics import median, quantiles

from trainmon.diagnosis.stretch import Stretch, total

PARTS, PART_BLOCKS = 5, (1, 2, 4, 8)
CLOSING_PARTS = 3
SHORTEST_BLOCK_SECONDS, LONGEST_BLOCK_SECONDS = 4.0, 120.0
BLOCKS_IN_AN_AGE = 25
FEWEST_BLOCK_STEPS = 4

SLOWED_SHARE = 0.3  # of the usual step, by which each part has to be longer
SLOWED_DEVIATIONS = 3
WARM_UP_SECONDS = 600.0  # for which a process may be slower than the one before it
WAITING_SHARE, WAITING_SHARE_TO_CLOSE = 0.3, 0.2

_RECENT_BLOCKS = 2 * PARTS * max(PART_BLOCKS)
_OLDER_STRETCHES = 32
_NEARLY_ALL = 0.85
_SAME_LOAD = 1.25


@dataclass
class Spell:
    steps: float  # since its onset, or infinite where that was this process's start
    part_blocks: int
    parts: list[Stretch]  # the latest, oldest first
    usual: Stretch | None = None  # for a slowdown

    @property
    def now(self) -> Stretch:
        """Without the oldest part, which may have begun before the onset."""
        return total(self.parts[1:])


class Rule:
    def __init__(self) -> None:
        self.slowed: Spell | None = None
        self.waiting: Spell | None = None
        self._open = Stretch()
        self._recent: deque[Stretch] = deque()
        self._older: list[Stretch] = []
        self.age_seconds = 0.0  # of the run's steps, in all its processes
        self._is_first_block = True
        self._judged = Stretch()  # this process's blocks after that one
        self._blocks_since_slowed = self._blocks_since_waiting = 0

    @property
    def seconds_to_next_block(self) -> float:
        length = self.age_seconds / BLOCKS_IN_AN_AGE
        return min(max(length, SHORTEST_BLOCK_SECONDS), LONGEST_BLOCK_SECONDS) - self._open.seconds

    @property
    def latest(self) -> Stretch:
        """What the run's next process is to compare itself with."""
        if self.slowed:
            return self.slowed.now
        return total([*self._older, *self._recent])

    def go_on_from(self, earlier: Stretch, age_seconds: float) -> None:
        self._older, self.age_seconds = [earlier], age_seconds

    def add(self, new: Stretch) -> bool:
        """Returns whether that has completed a block, and so may have changed the spells."""
        self._open = block = total([self._open, new])
        if self.seconds_to_next_block > 0 or block.steps < FEWEST_BLOCK_STEPS:
            return False
        self._open = Stretch()
        self.age_seconds += block.seconds
        if self._is_first_block:  # queues of batches and of kernels make it unusual
            self._is_first_block = False
            return False
        self._judged = total([self._judged, block])
        self._recent.append(block)
        if len(self._recent) > _RECENT_BLOCKS:
            self._retire(self._recent.popleft())
        self._blocks_since_slowed = 0 if self.slowed else self._blocks_since_slowed + 1
        self._blocks_since_waiting = 0 if self.waiting else self._blocks_since_waiting + 1
        self.slowed = (
            self._continue(self.slowed, _is_still_slow) if self.slowed else self._find_slowdown()
        )
        self.waiting = (
            self._continue(self.waiting, _is_still_waiting) if self.waiting else self._find_waits()
        )
        return True

    def _find_slowdown(self) -> Spell | None:
        blocks = [*self._older, *self._recent]
        for size, parts in self._windows(self._blocks_since_slowed):
            earlier, window = blocks[: -PARTS * size], total(parts)
            alike = [b for b in earlier if 1 / _SAME_LOAD < window.load_over(b) < _SAME_LOAD]
            earlier = alike if _in_shortest_blocks(alike) >= PARTS * size else earlier
            if _in_shortest_blocks(earlier) < PARTS * size:
                break  # a few quick steps at the start must not set the standard
            usual = self._usual(earlier)
            growth = partial(_growth, usual=usual)
            least = min(map(growth, parts))
            if least > SLOWED_SHARE and math.log1p(least) > self._noise(size, usual):
                steps = self._steps_since_rise(size, growth, self._blocks_since_slowed)
                if steps < math.inf or self._judged.seconds >= WARM_UP_SECONDS:
                    return Spell(steps, size, parts, usual)
        return None

    def _find_waits(self) -> Spell | None:
        for size, parts in self._windows(self._blocks_since_waiting):
            if all(_share_waited(part) > WAITING_SHARE for part in parts):
                steps = self._steps_since_rise(size, _wait_per_step, self._blocks_since_waiting)
                return Spell(steps, size, parts)
        return None

    def _continue(self, spell: Spell, holds: Callable[[Stretch, Spell], bool]) -> Spell | None:
        spell.steps += self._recent[-1].steps
        spell.parts = self._parts(spell.part_blocks)
        return spell if holds(total(spell.parts[-CLOSING_PARTS:]), spell) else None

    def _windows(self, blocks: int) -> Iterator[tuple[int, list[Stretch]]]:
        return ((size, self._parts(size)) for size in PART_BLOCKS if PARTS * size <= blocks)

    def _parts(self, size: int) -> list[Stretch]:
        blocks = list(self._recent)[-PARTS * size :]
        if size == 1:
            return blocks
        return [total(blocks[start : start + size]) for start in range(0, len(blocks), size)]

    def _noise(self, size: int, usual: Stretch) -> float:
        """How high chance may lift the logarithm of a part's pace. Outliers add little to it."""
        paces = [1 + _growth(block, usual) for block in self._recent]
        logs = [math.log(sum(paces[at : at + size])) for at in range(len(paces) - size + 1)]
        jitter = median(abs(a - b) for a, b in zip(logs, logs[size:], strict=False))
        # A pace that wanders slowly shows only in how far apart the earlier parts lie.
        earlier = logs[-4 * PARTS * size : -PARTS * size]
        low, _, high = quantiles(earlier, method="inclusive") if len(earlier) > 1 else (0, 0, 0)
        return SLOWED_DEVIATIONS * max(jitter, (high - low) / 1.35)  # both estimate one deviation

    def _steps_since_rise(
        self, size: int, figure: Callable[[Stretch], float], most_blocks: int
    ) -> float:
        """How many of the last steps are best seen as having the figure as it is now, and not 0."""
        blocks = [*self._older, *self._recent][-most_blocks:]
        high = figure(total(self._parts(size)[1:]))
        parts = [total(blocks[max(0, end - size) : end]) for end in range(len(blocks), 0, -size)]
        risen = [min(max(figure(part) / high, 0), 1) * part.steps for part in parts]
        gains = accumulate(up - part.steps / 2 for up, part in zip(risen, parts, strict=True))
        _, oldest = max((gain, at) for at, gain in enumerate(gains))
        # The rise lies in the oldest of those parts or in the one before, which are partly high.
        steps = sum(part.steps for part in parts[:oldest]) + sum(risen[oldest : oldest + 2])
        return math.inf if steps > _NEARLY_ALL * self._judged.steps else steps

    @staticmethod
    def _usual(blocks: list[Stretch]) -> Stretch:
        """The quicker half of the blocks, so that neither a warm-up nor a stall counts."""
        ends = list(accumulate(block.steps for block in blocks))
        middle = min(range(len(ends)), key=lambda at: abs(2 * ends[at] - ends[-1]), default=0) + 1
        halves = [total(half) for half in (blocks[:middle], blocks[middle:]) if half]
        return min(halves, key=lambda half: half.pace, default=Stretch())

    def _retire(self, block: Stretch) -> None:
        older = self._older
        older.append(block)
        if len(older) > _OLDER_STRETCHES:
            sizes = [first.steps + second.steps for first, second in pairwise(older)]
            at = sizes.index(min(sizes))
            older[at : at + 2] = [total(older[at : at + 2])]


def _in_shortest_blocks(blocks: list[Stretch]) -> float:
    seconds, steps = sum(b.seconds for b in blocks), sum(b.steps for b in blocks)
    return min(seconds / SHORTEST_BLOCK_SECONDS, steps / FEWEST_BLOCK_STEPS)


def _growth(stretch: Stretch, usual: Stretch) -> float:
    """As a share. Steps that take longer because they do more have not slowed."""
    return stretch.pace / (usual.pace * max(1.0, stretch.load_over(usual))) - 1


def _share_waited(stretch: Stretch) -> float:
    return stretch.waited_seconds / stretch.seconds if stretch.seconds else 0.0


def _wait_per_step(stretch: Stretch) -> float:
    is_much = _share_waited(stretch) > WAITING_SHARE_TO_CLOSE
    return stretch.waited_seconds / stretch.steps if is_much else 0.0


def _is_still_slow(latest: Stretch, spell: Spell) -> bool:
    return spell.usual is not None and _growth(latest, spell.usual) > SLOWED_SHARE / 2


def _is_still_waiting(latest: Stretch, spell: Spell) -> bool:
    return _share_waited(latest) > WAITING_SHARE_TO_CLOSE
