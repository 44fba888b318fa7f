"""Scores trainmon's ETA beside its peers' formulas. docs/architecture.md has the trace format.

Usage: python -m benchmarks.eta [FOLDER]   (default: seeded synthetic runs)
"""

import argparse
import json
import logging
from bisect import bisect_left
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean, geometric_mean, median

import trainmon
from benchmarks.synthetic_runs import SHAPES, make_trace

PERCENTS = range(5, 96)
# Below this, differences between errors are noise that would rule a geometric mean.
LEAST_ERROR = 0.001


@dataclass
class Stretch:
    """Some steps and the pauses after them. `step` and `elapsed` are the totals at its end."""

    steps: int
    seconds: float
    step: int
    elapsed: float
    pauses: dict[str, float] = field(default_factory=dict)


class Run:
    def __init__(self, trace):
        self.trace = trace
        self.total_steps = trace["total_steps"]
        self.stretches = []
        step, elapsed = 0, 0.0
        for kind, steps, seconds in trace["events"]:
            step, elapsed = step + steps, elapsed + seconds
            if kind == "train":
                self.stretches.append(Stretch(steps, seconds, step, elapsed))
            elif self.stretches:
                latest = self.stretches[-1]
                latest.pauses[kind] = latest.pauses.get(kind, 0) + seconds
                latest.elapsed = elapsed
        if step != self.total_steps:
            raise ValueError(f"its events hold {step} steps, but total_steps is {self.total_steps}")

    def questions(self):
        """At each percent of the steps: the index of the stretch, and the true time left."""
        ends = [stretch.step for stretch in self.stretches]
        for percent in PERCENTS:
            index = bisect_left(ends, self.total_steps * percent / 100)
            if ends[index] < self.total_steps:
                yield index, self.stretches[-1].elapsed - self.stretches[index].elapsed


# Each estimator yields its answer after each stretch.


def plain_mean(run):
    for now in run.stretches:
        yield now.elapsed / now.step * (run.total_steps - now.step)


def tqdm(run):
    """An exponential average with weight 0.3, in which a pause lengthens the step after it."""
    average = pause = 0.0
    for now in run.stretches:
        kept = 0.7**now.steps
        average = kept * average + (1 - kept) * now.seconds / now.steps
        average += 0.3 * pause * 0.7 ** (now.steps - 1)
        pause = sum(now.pauses.values())
        yield average / (1 - 0.7**now.step) * (run.total_steps - now.step)


def burn(run):
    """The mean since a warm-up of 30 s, or of 10 s and 10 steps."""
    warm = None
    for now in run.stretches:
        if warm:
            done = now.step - warm.step
            yield (now.elapsed - warm.elapsed) / done * (run.total_steps - done)
        else:
            yield None
            if now.elapsed > (10 if now.step >= 10 else 30):
                warm = now


def composer(run):
    """The mean since the first stretch, plus evaluations at the rate seen so far."""
    first, *rest = run.stretches
    evaluations, evaluated_at = [], None
    yield None
    for now in rest:
        if "eval" in now.pauses:
            evaluations.append(now.pauses["eval"])
            evaluated_at = now.step
        training = now.elapsed - first.elapsed - sum(evaluations)
        eta = training / (now.step - first.step) * (run.total_steps - now.step)
        if evaluations:
            per_step = len(evaluations) / (evaluated_at - first.step)
            to_come = per_step * (run.total_steps - evaluated_at)
            eta += to_come * fmean(evaluations[1:] or evaluations)
        yield eta


PEERS = {"mean": plain_mean, "tqdm": tqdm, "Burn": burn, "Composer": composer}


def statuses(run, asked):
    """The real recorder on a fake clock, told the schedule of the pauses that the trace shows."""
    now = 0.0
    shown = {kind for stretch in run.stretches for kind in stretch.pauses}
    schedule = {
        option: f"{steps} steps"
        for option, kind in {"eval_every": "eval", "save_every": "checkpoint"}.items()
        if kind in shown and (steps := run.trace.get(f"{option}_steps"))
    }
    with trainmon.Recorder(
        "eta-benchmark",
        total_steps=run.total_steps,
        log_every="off",
        serve=False,
        progress=False,
        clock=lambda: now,
        **schedule,
    ) as recorder:
        for index, stretch in enumerate(run.stretches):
            for _ in range(stretch.steps):
                now += stretch.seconds / stretch.steps
                if recorder.step().stop and stretch is not run.stretches[-1]:
                    raise SystemExit(f"stopped: {recorder.status().stop_reason}")
            for kind, seconds in stretch.pauses.items():
                with recorder.evaluating() if kind == "eval" else recorder.saving():
                    now += seconds
            if index in asked:
                yield index, recorder.status()


@dataclass
class Score:
    errors: dict[str, float]
    coverage: float
    width: float


def score(run):
    questions = list(run.questions())
    ours = dict(statuses(run, dict(questions)))
    answers = {name: list(estimator(run)) for name, estimator in PEERS.items()}
    answers["trainmon"] = {index: status.eta_seconds for index, status in ours.items()}
    errors = {
        name: max(LEAST_ERROR, fmean(error(etas[index], truth) for index, truth in questions))
        for name, etas in answers.items()
    }
    intervals = [
        (ours[index].eta_low_seconds / truth, ours[index].eta_high_seconds / truth)
        for index, truth in questions
        if ours[index].eta_seconds is not None
    ]
    coverage = sum(low <= 1 <= high for low, high in intervals) / len(questions)
    return Score(errors, coverage, median([high - low for low, high in intervals] or [1]))


def error(eta, truth):
    return 1 if eta is None else abs(eta / truth - 1)


def combine(scores):
    return Score(
        {name: geometric_mean(one.errors[name] for one in scores) for name in scores[0].errors},
        fmean(one.coverage for one in scores),
        median(one.width for one in scores),
    )


def print_row(name, result):
    figures = [*result.errors.values(), result.coverage, result.width]
    print(f"{name:18}", *(f"{figure:9.2%}" for figure in figures), flush=True)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", nargs="?", type=Path, help="holds one JSON trace per run")
    parser.add_argument("--seeds", type=int, default=10, help="synthetic runs of each shape")
    options = parser.parse_args(arguments)

    groups = defaultdict(list)
    if options.folder:
        for path in sorted(options.folder.glob("*.json")):
            try:
                groups[path.stem].append(Run(json.loads(path.read_bytes())))
            except (ValueError, KeyError, TypeError) as problem:
                parser.error(f"{path} is not a trace: {problem!r}")
    else:
        for shape in SHAPES:
            for seed in range(options.seeds):
                groups[shape.__name__].append(Run(make_trace(shape, seed)))
    if not groups:
        parser.error("no runs to score: give a folder with .json traces, or --seeds above 0")

    print(f"{'error':18}", *(f"{name:>9}" for name in [*PEERS, "trainmon", "coverage", "width"]))
    scores = []
    for name, runs in groups.items():
        scores += map(score, runs)
        print_row(name, combine(scores[-len(runs) :]))
    overall = combine(scores)
    print_row("all", overall)
    print(f"trainmon / Composer: {overall.errors['trainmon'] / overall.errors['Composer']:.2f}")
    return overall


if __name__ == "__main__":
    logging.getLogger("trainmon").setLevel(logging.ERROR)
    main()
