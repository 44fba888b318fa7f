"""Training scripts as users write them, each of which also runs without trainmon.

A script takes a `Job`. At each `job.moment()` it may be signalled or killed.
"""

import itertools
import random
import signal
from contextlib import contextmanager, nullcontext
from functools import partial

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, Sampler
from torchdata.stateful_dataloader import StatefulDataLoader
from tqdm import tqdm

import trainmon

EPOCHS = 3


class Killed(BaseException):
    pass


class WithoutTrainmon:
    due = trainmon.Due()

    def __init__(self, total_epochs=None, total_steps=None, evaluate=None, **_):
        self._epochs, self._steps, self._evaluate = total_epochs, total_steps, evaluate

    def epochs(self):
        for epoch in range(self._epochs):
            yield epoch
            if self._evaluate:
                self._evaluate(None)

    def steps(self):
        return range(self._steps)

    def batches(self, loader, skip=True, numbered=False):
        return enumerate(loader) if numbered else loader

    def step(self, **scalars):
        return self.due

    def evaluating(self):
        return nullcontext()


class Job:
    """Runs a script until it is complete. Without a folder, trainmon is not used."""

    def __init__(self, script, folder=None, upsets=(), **settings):
        self.script, self.folder, self.settings = script, folder, settings
        self.upsets, self.moments, self.processes = dict(upsets), 0, 0
        self.trained_on = []

    def run(self):
        while True:
            self.processes += 1
            assert self.processes < 50, "the job makes no progress"
            for seed in (random.seed, np.random.seed, torch.manual_seed):
                seed(0)
            self.model = torch.nn.Sequential(
                torch.nn.Linear(2, 8), torch.nn.Dropout(0.5), torch.nn.Linear(8, 1)
            )
            self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.1)
            self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.9)
            try:
                self.script(self)
            except Killed:
                continue
            if not self.folder or self.rec.status().stop_reason == "completed":
                return self

    @contextmanager
    def recorder(self, more=(), **settings):
        state = {"model": self.model, "optimizer": self.optimizer, "scheduler": self.scheduler}
        settings = settings if "total_steps" in settings else {"total_epochs": EPOCHS} | settings
        if not self.folder:
            yield WithoutTrainmon(**settings)
            return
        settings |= {"serve": False, "progress": False} | self.settings
        self.rec = trainmon.Recorder(state=state | dict(more), checkpoints=self.folder, **settings)
        with self.rec:
            yield self.rec

    def moment(self):
        self.moments += 1
        match self.upsets.get(self.moments):
            case "signal":
                signal.raise_signal(signal.SIGTERM)
            case "kill":
                raise Killed
            case "evaluate":
                self.rec.request_evaluation()

    def backward(self, batch, scale=lambda loss: loss):
        self.trained_on.append(batch[:, 0].round().int().tolist())
        noise = random.random() + np.random.rand()
        scale((self.model(batch / 10) - noise).square().mean()).backward()
        self.moment()

    def update(self):
        self.optimizer.step()
        self.optimizer.zero_grad()

    def learn(self, batch):
        self.backward(batch)
        self.update()

    def weights(self):
        return torch.cat([p.detach().flatten() for p in self.model.parameters()]).tolist()


class Noisy(Dataset):
    """An item is its index and a draw from each global generator, as augmentation makes."""

    def __init__(self, size=8):
        self.size, self.loads = size, 0

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        self.loads += 1
        return torch.tensor([index, random.random() + np.random.rand() + torch.rand(()).item()])


class Stream(IterableDataset):
    def __iter__(self):
        order = np.random.permutation(8)
        yield from (torch.tensor([float(index), 1.0]) for index in order)
        torch.rand(())


class CountsEpochs(Sampler):
    def __init__(self):
        self.epoch = 0

    def __len__(self):
        return 8

    def __iter__(self):
        self.epoch += 1
        return iter(np.random.default_rng(self.epoch).permutation(8).tolist())

    def state_dict(self):
        return {"epoch": self.epoch}

    def load_state_dict(self, state):
        self.epoch = state["epoch"]


def plain():
    return torch.stack([torch.arange(8.0), torch.ones(8)], 1)


def seeded(seed=7):
    return torch.Generator().manual_seed(seed)


def over(make_loader, *, named=lambda loader: {}, wrap=lambda loader: loader, skip=True):
    def script(job):
        loader = make_loader()
        with job.recorder(named(loader)) as rec:
            for _ in rec.epochs():
                for batch in rec.batches(wrap(loader), skip=skip):
                    job.learn(batch)
                    rec.step()
                job.scheduler.step()
                job.moment()

    return script


def remade(make_loader):
    def script(job):
        kept = seeded()
        with job.recorder() as rec:
            for epoch in rec.epochs():
                for batch in rec.batches(make_loader(epoch, kept)):
                    job.learn(batch)
                    rec.step()
                job.moment()

    return script


def random_batches(job):
    """As nanoGPT does, with its evaluation at the top."""
    data, rng, numbers = plain(), np.random.default_rng(1), seeded()
    with job.recorder({"rng": rng, "numbers": numbers}, total_steps=6) as rec:
        torch.rand(3)
        for step in rec.steps():
            if step % 2 == 0:
                job.model(data[torch.randint(8, (2,))])
            noise = rng.random() + torch.rand((), generator=numbers)
            job.learn(data[torch.randint(8, (2,))] + noise / 10)
            rec.step()


def only_step(job):
    data = plain()
    with job.recorder(total_steps=5) as rec:
        for _ in range(rec.status().step if job.folder else 0, 5):
            job.learn(data[torch.randint(8, (2,))])
            if rec.step().stop:
                break


def endless_loader(job):
    def cycle():
        while True:
            yield from loader

    loader = StatefulDataLoader(plain(), 3, shuffle=True)
    with job.recorder({"loader": loader}, total_steps=7) as rec:
        batches = cycle()
        for _ in rec.steps():
            job.learn(next(batches))
            rec.step()


def work_after_step(job):
    loader, counts = DataLoader(plain(), 3, shuffle=True), {"steps": 0}
    with job.recorder({"counts": counts}) as rec:
        for _ in rec.epochs():
            for batch in rec.batches(loader):
                job.learn(batch + counts["steps"] / 100)
                rec.step()
                job.moment()
                job.scheduler.step()
                counts["steps"] += 1


def occasional_work_after_step(job):
    data = plain()
    with job.recorder(total_steps=7) as rec:
        for step in rec.steps():
            job.learn(data[:2])
            rec.step()
            if step % 3 == 2:
                job.model(data)


def work_before_the_pass(job):
    data, totals = plain(), {"seen": 0}
    with job.recorder({"totals": totals}) as rec:
        for _ in rec.epochs():
            job.optimizer.param_groups[0]["lr"] *= 0.5
            totals["seen"] = 0
            job.moment()
            for indices in rec.batches(torch.randperm(8).split(3)):
                totals["seen"] += len(indices)
                job.learn(data[indices] + totals["seen"] / 100)
                rec.step()


def accumulation(job):
    loader, scaler = (
        DataLoader(Noisy(10), 2, shuffle=True),
        torch.amp.GradScaler("cpu", 4.0, 2.0, 0.5, 2),
    )

    def update():
        torch.nn.utils.clip_grad_norm_(job.model.parameters(), 10.0)  # so that the scale matters
        scaler.step(job.optimizer)
        scaler.update()
        job.optimizer.zero_grad()
        rec.step()

    with job.recorder({"scaler": scaler}) as rec:
        for _ in rec.epochs():
            pending = 0
            for batch in rec.batches(loader):
                job.backward(batch, scaler.scale)
                pending += 1
                if pending == 2:
                    pending = 0
                    update()
            if pending:
                update()
            job.scheduler.step()


def numbered(job, *, by):
    loader = DataLoader(Noisy(10), 2, shuffle=True)
    with job.recorder() as rec:
        for _ in rec.epochs():
            for index, batch in by(rec, loader):
                job.backward(batch)
                if (index + 1) % 2 == 0 or index + 1 == len(loader):
                    job.update()
                    rec.step()


def gradients_cross_epochs(job):
    loader, counts = DataLoader(plain(), 3, shuffle=True), {"batches": 0}
    with job.recorder({"counts": counts}, total_epochs=4) as rec:
        for _ in rec.epochs():
            for batch in rec.batches(loader):
                job.backward(batch)
                counts["batches"] += 1
                if counts["batches"] % 2 == 0:
                    job.update()
                    rec.step()


def averaged(job):
    loader, average = DataLoader(plain(), 4), torch.optim.swa_utils.AveragedModel(job.model)
    with job.recorder({"average": average}) as rec:
        for _ in rec.epochs():
            for batch in rec.batches(loader):
                job.learn(batch)
                rec.step()
            if rec.due.stop:
                break
            average.update_parameters(job.model)
            job.moment()
    job.model = average


def evaluations(job, *, by):
    shared = seeded()
    loader = DataLoader(plain(), 4, shuffle=True, generator=shared)
    held_out = DataLoader(Noisy(4), 2, generator=shared)

    def evaluate(step):
        for batch in rec.batches(held_out if by == "callback" else iter(held_out)):
            job.model(batch)
            job.moment()

    settings = {"evaluate": evaluate, "eval_every": "1 epoch"} if by == "callback" else {}
    with job.recorder(**settings) as rec:
        for _ in rec.epochs():
            if by == "head":
                job.optimizer.param_groups[0]["lr"] *= 0.5
                torch.rand(1)
                with rec.evaluating():
                    evaluate(None)
            for batch in rec.batches(loader):
                job.learn(batch)
                rec.step()
            if rec.due.stop:
                break
            job.scheduler.step()
            if by == "body":
                with rec.evaluating():
                    evaluate(None)


def one_step_an_epoch(job):
    data = plain()
    with job.recorder(total_epochs=5) as rec:
        for _ in rec.epochs():
            job.learn(data)
            rec.step()
            job.scheduler.step()


def chained(job, *, seeds=(), join=itertools.chain):
    options = [{"generator": seeded(seed)} for seed in seeds] or [{}, {}]
    parts = [DataLoader(plain()[:6], 3, shuffle=True, **each) for each in options]
    with job.recorder(total_epochs=2) as rec:
        for _ in rec.epochs():
            for batch in rec.batches(join(*parts)):
                job.learn(batch)
                rec.step()


def cycled(job):
    def cycle():
        while True:
            yield from rec.batches(loader)

    loader = DataLoader(plain(), 3, shuffle=True)
    with job.recorder(total_steps=7) as rec:
        batches = cycle()
        for _ in rec.steps():
            job.learn(next(batches))
            rec.step()


def shuffled_by_the_head(job):
    data, order = plain(), {"list": list(range(8)), "array": np.arange(8)}
    with job.recorder({"order": order}) as rec:
        for _ in rec.epochs():
            random.shuffle(order["list"])
            np.random.shuffle(order["array"])
            for batch in rec.batches(data[order["list"]][order["array"]].split(3)):
                job.learn(batch)
                rec.step()


def thawed(job):
    job.model[0].requires_grad_(False)
    with job.recorder() as rec:
        for epoch in rec.epochs():
            if epoch == 1:
                job.model.requires_grad_(True)
            for batch in rec.batches(plain().split(4)):
                job.learn(batch)
                rec.step()


def three_steps_a_batch(job):
    with job.recorder(total_epochs=2) as rec:
        for _ in rec.epochs():
            for batch in rec.batches(plain().split(4)):
                for _ in range(3):
                    job.learn(batch)
                    rec.step()


def stopping_early(job):
    stopping = {"bad_epochs": 0}
    with job.recorder({"stopping": stopping}, total_epochs=9) as rec:
        for _ in rec.epochs():
            if stopping["bad_epochs"] == 2:
                break
            for batch in rec.batches(plain().split(4)):
                job.learn(batch)
                rec.step()
            stopping["bad_epochs"] += 1
            job.moment()


def shuffled(data=Noisy, kind=DataLoader, size=3, **options):
    return lambda: kind(data(), size, shuffle=True, **options)


def with_generator(size, kind=DataLoader, **options):
    return lambda: kind(plain(), size, shuffle=True, generator=seeded(), **options)


SCRIPTS = {
    "shuffle": over(shuffled()),
    "own generator": over(with_generator(3)),
    "own generator, whole batches": over(with_generator(4)),
    "named own generator": over(with_generator(4), named=lambda it: {"order": it.generator}),
    "stream": over(lambda: DataLoader(Stream(), 4)),
    "sampler with a state": over(
        lambda: DataLoader(plain(), 3, sampler=CountsEpochs()),
        named=lambda loader: {"sampler": loader.sampler},
    ),
    "stateful": over(shuffled(kind=StatefulDataLoader)),
    "stateful, own generator": over(with_generator(4, StatefulDataLoader)),
    "stateful, named": over(shuffled(kind=StatefulDataLoader), named=lambda it: {"loader": it}),
    "stateful, named and hidden": over(
        shuffled(kind=StatefulDataLoader),
        named=lambda loader: {"loader": loader},
        wrap=lambda loader: (batch for batch in loader),
    ),
    "in a bar": over(with_generator(3), wrap=lambda loader: tqdm(loader, disable=True)),
    "stateful, in a bar": over(
        shuffled(kind=StatefulDataLoader), wrap=lambda loader: tqdm(loader, disable=True)
    ),
    "a part": over(shuffled(), wrap=lambda loader: itertools.islice(loader, 2)),
    "indices": over(shuffled(), skip="indices"),
    "indices, own generator": over(with_generator(4), skip="indices"),
    "remade, seeded by epoch": remade(
        lambda epoch, _: DataLoader(plain(), 4, shuffle=True, generator=seeded(epoch))
    ),
    "remade, one generator": remade(
        lambda _, kept: DataLoader(plain(), 4, shuffle=True, generator=kept)
    ),
    "remade, random subset": remade(lambda *_: DataLoader(plain()[torch.randperm(8)[:6]], 3)),
    "random batches": random_batches,
    "only step": only_step,
    "endless loader": endless_loader,
    "work after step": work_after_step,
    "occasional work after step": occasional_work_after_step,
    "work before the pass": work_before_the_pass,
    "accumulation": accumulation,
    "numbered": partial(numbered, by=lambda rec, loader: rec.batches(loader, numbered=True)),
    "enumerated": partial(numbered, by=lambda rec, loader: rec.batches(enumerate(loader))),
    "gradients cross epochs": gradients_cross_epochs,
    "averaged": averaged,
    "evaluate callback": lambda job: evaluations(job, by="callback"),
    "evaluation after the pass": lambda job: evaluations(job, by="body"),
    "evaluation before the pass": lambda job: evaluations(job, by="head"),
    "chained": chained,
    "chained, own generators": partial(chained, seeds=[1, 1]),
    "zipped": partial(chained, seeds=[1, 2], join=lambda *p: map(torch.cat, zip(*p, strict=True))),
    "cycled": cycled,
    "shuffled by the head": shuffled_by_the_head,
    "thawed": thawed,
    "three steps a batch": three_steps_a_batch,
    "stopping early": stopping_early,
    "one step an epoch": one_step_an_epoch,
}
