"""Seeded imitations of the ways in which the pace of a real run varies, as traces."""

import itertools
import math
import random

STRETCHES = 200


def steady(rng):
    return [1.0] * STRETCHES


def noisy(rng):
    return [rng.lognormvariate(0, 0.1) for _ in range(STRETCHES)]


def stalls(rng):
    """A shared file system that hangs now and then."""
    return [1 + (rng.random() < 0.02) * rng.expovariate(1) for _ in range(STRETCHES)]


def cold_cache(rng):
    """The first pass reads from disk, the others from memory."""
    first_pass, slowdown = rng.randint(4, 20), rng.uniform(1.1, 2)
    return [slowdown if i < first_pass else 1.0 for i in range(STRETCHES)]


def epochs(rng):
    """The loader's workers start again at each epoch."""
    length, restart = rng.randint(3, 25), rng.uniform(0.05, 0.5)
    return [1 + (i % length == 0) * restart for i in range(STRETCHES)]


def drift(rng):
    """A leak, or sequences that grow."""
    change = rng.uniform(-0.1, 0.3)
    return [1 + change * i / STRETCHES for i in range(STRETCHES)]


def shift(rng):
    """Layers are unfrozen, or an augmentation is switched off."""
    start, factor = rng.randint(20, 180), rng.lognormvariate(0, 0.3)
    return [factor if i >= start else 1.0 for i in range(STRETCHES)]


def neighbour(rng):
    """Another job shares the machine for a while."""
    start, length, factor = rng.randint(0, 190), rng.randint(5, 30), rng.uniform(1.1, 2)
    return [factor if start <= i < start + length else 1.0 for i in range(STRETCHES)]


def wander(rng):
    """The load on a cluster comes and goes."""
    shocks = (rng.gauss(0, 0.02) for _ in range(STRETCHES))
    return [math.exp(x) for x in itertools.accumulate(shocks, lambda x, shock: 0.9 * x + shock)]


SHAPES = (steady, noisy, stalls, cold_cache, epochs, drift, shift, neighbour, wander)


def make_trace(shape, seed):
    """A run with a slow first step and some jitter, mostly with evaluations and saves."""
    rng = random.Random(f"{shape.__name__} {seed}")
    stretch, pace = rng.choice([5, 10, 25]), 10 ** rng.uniform(-0.7, 0.7)
    schedule = {kind: rng.choice([0, 5, 10, 20, 30]) * stretch for kind in ("eval", "checkpoint")}
    costs = {
        "eval": rng.uniform(0.01, 0.15) * schedule["eval"] * pace,
        "checkpoint": rng.uniform(0.002, 0.03) * schedule["checkpoint"] * pace,
    }
    total = STRETCHES * stretch
    events = [["train", 1, pace + rng.uniform(1, 60)]]
    for index, factor in enumerate(shape(rng)):
        step, steps = (index + 1) * stretch, stretch - (index == 0)
        events.append(["train", steps, steps * pace * factor * rng.lognormvariate(0, 0.01)])
        for kind, every in schedule.items():
            if every and (step % every == 0 or (kind == "checkpoint" and step == total)):
                cold = rng.uniform(1, 1.5) if step == every else 1
                events.append([kind, 0, costs[kind] * cold * rng.lognormvariate(0, 0.05)])
    return {
        "total_steps": total,
        "eval_every_steps": schedule["eval"] or None,
        "save_every_steps": schedule["checkpoint"] or None,
        "events": events,
    }
