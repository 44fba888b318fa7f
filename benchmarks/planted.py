"""One real training run with one trouble planted in it. benchmarks/slowdowns.py runs many.

Usage: python benchmarks/planted.py SCENE SEED

It prints the findings as JSON: the first of the kind that the scene expects, or else all it saw.
A step is a little real training and a sleep, which stands in for a GPU. Scenes that are about the
processor train on it for the whole step.
"""

import json
import logging
import multiprocessing
import os
import random
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset

import trainmon

STEP_SECONDS, BATCH = 0.02, 4
WATCHED_SECONDS = 60  # after the planting


def spin(seconds: float) -> None:
    until = time.thread_time() + seconds
    while time.thread_time() < until:
        pass


class Samples(Dataset):
    def __init__(self, scene: "Scene") -> None:
        self.scene = scene

    def __len__(self) -> int:
        return BATCH * self.scene.epoch_batches

    def __getitem__(self, index: int) -> torch.Tensor:
        self.scene.load()
        return torch.full((64,), index % 7 / 7)


class Scene:
    """An undisturbed run. `size` is the time that a trouble adds to a step."""

    kind, words = "", ""  # of the finding that is right
    at_once, ranks = 4, 1  # how many such runs two cores can hold
    workers, epoch_batches = 1, 10**5
    plant_seconds = 30

    def __init__(self, seed: int) -> None:
        self.random = random.Random(seed)
        self.size = STEP_SECONDS * self.random.uniform(0.6, 1.2)
        self.planted = multiprocessing.RawValue("b", False)  # the workers see it too
        self.model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Linear(64, 1))
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=1e-3)

    def settings(self) -> dict[str, object]:
        return {}

    def plant(self) -> None:
        self.planted.value = True

    def start_worker(self, worker: int) -> None:
        pass

    def load(self) -> None:
        pass

    def work(self) -> None:
        time.sleep(STEP_SECONDS)

    def train(self, batch: torch.Tensor) -> torch.Tensor:
        self.work()
        loss = self.model(batch).square().mean()
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return loss


class OnTheProcessor(Scene):
    at_once = 2

    def work(self) -> None:
        matrix = torch.ones(256, 256)
        for _ in range(30):
            matrix @ matrix


class Noisy(Scene):
    """Steps of very uneven length, stalls, short epochs, evaluations and saves."""

    epoch_batches = 300

    def settings(self) -> dict[str, object]:
        pauses = {"save": lambda step: time.sleep(1), "evaluate": lambda step: spin(1)}
        return pauses | {"save_every": "11s", "eval_every": "17s"}

    def work(self) -> None:
        time.sleep(STEP_SECONDS * self.random.lognormvariate(0, 0.8))
        if self.random.random() < 0.001:
            time.sleep(self.random.uniform(1, 4))


class Garbage(Scene):
    kind, words = "slowed", "garbage collection"
    at_once = 3

    def plant(self) -> None:
        super().plant()
        self.kept, self.records = [], self.random.randrange(30_000, 60_000)

    def work(self) -> None:
        super().work()
        if self.planted.value:  # records that outlive the young generations, as in a replay buffer
            self.kept.append([[] for _ in range(self.records)])
            if len(self.kept) > 8:
                old = self.kept.pop(0)
                old.append(old)  # a cycle, which only a full collection frees


class Recompiles(Scene):
    kind, words = "slowed", "torch.compile"
    at_once = 3

    def __init__(self, seed: int) -> None:
        super().__init__(seed)
        self.compiled = torch.compile(self.model, backend="aot_eager", dynamic=False)
        torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit
        self.length, self.due_at = 1, 0.0

    def work(self) -> None:
        super().work()
        began = time.monotonic()
        is_new = self.planted.value and began > self.due_at
        self.length += is_new
        self.compiled(torch.ones(self.length, 64))
        if is_new:
            self.due_at = began + (time.monotonic() - began) * (1 + STEP_SECONDS / self.size)


class BusyCores(OnTheProcessor):
    kind, words = "slowed", "a free core"
    at_once = 1

    def plant(self) -> None:
        for _ in range(2 * len(os.sched_getaffinity(0))):
            multiprocessing.Process(target=spin, args=[WATCHED_SECONDS], daemon=True).start()


class SlowRank(Scene):
    kind, words = "slowed", "rank 1 "
    at_once, ranks = 3, 2

    def __init__(self, seed: int) -> None:
        super().__init__(seed)
        dist.init_process_group("gloo")
        self.model = torch.nn.parallel.DistributedDataParallel(self.model)

    def work(self) -> None:
        time.sleep(STEP_SECONDS + self.size * (self.planted.value and dist.get_rank() == 1))


class Leak(Scene):
    """It keeps 60 MB a second. No limit is near, so a sleep stands in for the paging."""

    kind, words = "slowed", "host memory"
    at_once = 3

    def work(self) -> None:
        super().work()
        if self.planted.value:
            self.kept = [*getattr(self, "kept", []), torch.ones(600_000)]
            time.sleep(self.size)


class SlowSave(Scene):
    """A thread writes a checkpoint with a pure-Python encoder, which holds the GIL."""

    kind, words = "slowed", "a save was being written"
    at_once = 2
    plant_seconds = 50  # a trouble that comes and goes is judged over 40 s, against as much before

    def settings(self) -> dict[str, object]:
        return {"save": self.save, "save_every": "2s"}

    def save(self, step: int) -> Future | None:
        if not self.planted.value:
            return None
        future = Future()

        def write() -> None:
            spin(self.random.uniform(4, 8))
            future.set_result(None)

        threading.Thread(target=write, daemon=True).start()
        return future


class SlowDecoding(Scene):
    kind, words = "slowed", "worker is busy"
    at_once = 2

    def load(self) -> None:
        spin((STEP_SECONDS + self.size) / BATCH * self.planted.value)


class SlowStorage(Scene):
    kind, words = "slowed", "waiting for storage"
    workers = 2

    def load(self) -> None:
        time.sleep(self.workers * (STEP_SECONDS + self.size) / BATCH * self.planted.value)


class NoWorkers(Scene):
    kind, words = "input_bound", "no workers"
    workers, at_once = 0, 3

    def load(self) -> None:
        spin(self.size / BATCH)


class ShortEpochs(Scene):
    kind, words = "input_bound", "persistent_workers"
    epoch_batches = 50

    def start_worker(self, worker: int) -> None:
        time.sleep(self.epoch_batches * self.size)


SCENES = {
    scene.__name__: scene
    for scene in (
        *(Garbage, Recompiles, BusyCores, SlowRank, Leak, SlowSave),
        *(SlowDecoding, SlowStorage, NoWorkers, ShortEpochs, OnTheProcessor, Noisy),
    )
}


def steps(scene: Scene, rec: trainmon.Recorder) -> Iterator[float]:
    """Yields the age of the run after each."""
    loader = DataLoader(
        Samples(scene), BATCH, num_workers=scene.workers, worker_init_fn=scene.start_worker
    )
    began = None
    for _ in rec.epochs():
        for batch in rec.batches(loader):
            rec.step(loss=scene.train(batch), samples=BATCH)
            began = began or time.monotonic()
            yield time.monotonic() - began


def main(name: str, seed: int) -> None:
    logging.getLogger("trainmon").setLevel(logging.ERROR)
    torch.set_num_threads(1)
    scene, seen = SCENES[name](seed), {}
    planted_step, planted_at, looked_at = 0, 0.0, 0.0
    settings = {"total_steps": 10**6, "port": 0, "progress": False} | scene.settings()
    with trainmon.Recorder(f"{name}-{seed}", **settings) as rec:
        for step, age in enumerate(steps(scene, rec), 1):
            if age > scene.plant_seconds and not planted_step and scene.kind == "slowed":
                planted_step, planted_at = step, age
                scene.plant()
            if age > looked_at + 1:
                looked_at = age
                for finding in rec.status().findings:
                    facts = {"message": finding.message, "after_seconds": age - planted_at}
                    is_early = scene.kind == "slowed" and not planted_step
                    seen.setdefault("early" if is_early else finding.kind, facts)
                if scene.kind in seen or age > scene.plant_seconds + WATCHED_SECONDS:
                    rec.request_stop(save=False)
    if os.environ.get("RANK", "0") == "0":
        print(json.dumps(seen))
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    if len(sys.argv) != 3 or sys.argv[1] not in SCENES:
        sys.exit(f"{__doc__}\nThe scenes of {Path(__file__).name}: {', '.join(SCENES)}")
    main(sys.argv[1], int(sys.argv[2]))
