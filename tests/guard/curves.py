"""Made-up losses, as lists whose first item is that of step 1."""

import math
import random


def falling(steps, seed=0, noise=0.05):
    rng = random.Random(seed)
    return [2 + 6 * (step + 10) ** -0.4 + rng.gauss(0, noise) for step in range(steps)]


def raised(curve, first, last=math.inf, by=3.0):
    return [value + by * (first <= step <= last) for step, value in enumerate(curve, 1)]


def overflowed(curve, first, last=math.inf):
    return [math.nan if first <= step <= last else v for step, v in enumerate(curve, 1)]


def warm_restarts(steps, period=400):
    """Each restart throws the loss a third of the way back up, for a while."""
    curve = falling(steps)
    return [value + 0.5 * (1 - step % period / period) ** 2 for step, value in enumerate(curve)]


def alternating(steps, turn):
    curve = falling(steps)
    return [value + 4 * (step // turn % 2) for step, value in enumerate(curve)]
