"""Compares a loop under some load with the same loop without it, on a machine whose speed wanders.

The two take many short turns, in a random order within each pair. The figure is a ratio of sums.
A median would be steadier, but blind to a cost that falls on only a few turns.
"""

import math
import random
import statistics
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

STEPS_IN_A_TURN = 20
BATCHES = 30
STUDENTS_T = 2.045  # for 95%, with BATCHES - 1 degrees of freedom


class Turn(NamedTuple):
    steps: int
    seconds: float
    other_threads_seconds: float  # of CPU time


class Ratio(NamedTuple):
    value: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.value:.3f} ({self.low:.3f} to {self.high:.3f})"


Step = Callable[[], object]
Stretch = Callable[[Step], int]  # takes the steps of one turn, and says how many those were


def undisturbed(step: Step, steps: int = STEPS_IN_A_TURN) -> int:
    for _ in range(steps):
        step()
    return steps


def alternate(step: Step, loaded: Stretch, seconds: float) -> tuple[list[Turn], list[Turn]]:
    """The loaded turns, and the quiet one of each one's pair."""
    sides: list[tuple[Stretch, list[Turn]]] = [(loaded, []), (undisturbed, [])]
    end = time.monotonic() + seconds
    while time.monotonic() < end or len(sides[0][1]) < BATCHES:
        for stretch, turns in random.sample(sides, 2):
            others, began = other_threads_seconds(), time.perf_counter()
            steps = stretch(step)
            elapsed = time.perf_counter() - began
            turns.append(Turn(steps, elapsed, other_threads_seconds() - others))
    return sides[0][1], sides[1][1]


def other_threads_seconds() -> float:
    return time.process_time() - time.thread_time()


def speed(loaded: Sequence[Turn], quiet: Sequence[Turn]) -> Ratio:
    """The loaded speed over the quiet one, with its 95% confidence interval.

    Neighbouring pairs share the machine's mood, so the spread is taken between batches of them.
    """
    deserved = [
        ours.steps * bare.seconds / bare.steps for ours, bare in zip(loaded, quiet, strict=True)
    ]
    taken = [turn.seconds for turn in loaded]
    value = sum(deserved) / sum(taken)
    errors = [0.0] * BATCHES
    for index, (due, seconds) in enumerate(zip(deserved, taken, strict=True)):
        errors[index * BATCHES // len(taken)] += due - value * seconds
    margin = STUDENTS_T * statistics.stdev(errors) * math.sqrt(BATCHES) / sum(taken)
    return Ratio(value, value - margin, value + margin)
