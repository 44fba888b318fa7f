"""Loops that have never heard of trainmon. Each runs in a forked process, as a run of its name.

Time passes by `spend`, in whole seconds, so that the real time that a step takes is lost in them.
"""

import itertools
import multiprocessing
import os
import time

import torch
import torch._dynamo
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, Dataset, IterableDataset

real_clock, spent = time.monotonic, [0]
time.monotonic = lambda: real_clock() + spent[0]
LOOPS = []


def spend(seconds):
    spent[0] += seconds


def loop(function):
    LOOPS.append(function)


class Rows(Dataset):
    def __init__(self, count, seconds=0):
        self.count, self.seconds = count, seconds

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        spend(self.seconds)
        return torch.ones(2)


def weight_and_optimizer(kind=torch.optim.SGD):
    weight = torch.nn.Parameter(torch.zeros(()))
    return weight, kind([weight], lr=0.5)


def backward(weight, value):
    (weight * 0 + value).backward()


def train(weight, optimizer, value=1.0, seconds=0):
    optimizer.zero_grad()
    spend(seconds)
    backward(weight, value)
    optimizer.step()


@loop
def epochs_with_evaluations():
    weight, optimizer = weight_and_optimizer()
    loader, validation = DataLoader(Rows(7, 5), 2), DataLoader(Rows(20, 5))
    for _ in range(3):
        for _ in loader:
            train(weight, optimizer, seconds=30)
        with torch.no_grad():
            for _ in validation:
                spend(45)
        spend(100)  # as for a save


@loop
def evaluations_amid_an_epoch():
    weight, optimizer = weight_and_optimizer()
    loader = DataLoader(Rows(12))
    for step, _ in enumerate(loader, 1):
        train(weight, optimizer, seconds=10)
        if step % 4 == 0:
            for _ in itertools.islice(loader, 6):  # the same loader, with gradients, and left early
                spend(100)


@loop
def only_the_evaluation_has_a_loader():
    weight, optimizer = weight_and_optimizer()
    validation = itertools.chain.from_iterable(itertools.repeat(DataLoader(Rows(100))))
    for step in range(1, 7):
        train(weight, optimizer)
        spend(10)
        with torch.no_grad():
            for _ in range(5 * (step % 2)):
                next(validation)
                spend(100)


@loop
def accumulation():
    weight, optimizer = weight_and_optimizer()
    for index, _ in enumerate(DataLoader(Rows(16), 2), 1):
        loss = weight * 0 + index / 4
        loss.backward()
        loss.detach().zero_()
        if index % 4 == 0:
            optimizer.step()


@loop
def micro_batches_drawn_at_once():
    weight, optimizer = weight_and_optimizer()
    loader = DataLoader(Rows(16), 2)
    for _ in range(2):
        batches = iter(loader)
        while group := list(itertools.islice(batches, 4)):
            for _ in group:
                backward(weight, 0.25)
            optimizer.step()


@loop
def a_peek_and_two_loaders():
    weight, optimizer = weight_and_optimizer()
    labelled, unlabelled = DataLoader(Rows(8), 2), DataLoader(Rows(12), 3)
    peeks = iter(DataLoader(Rows(200))), iter(labelled)
    list(map(next, peeks))
    for _ in range(2):
        for _ in zip(unlabelled, labelled, strict=True):
            train(weight, optimizer)


@loop
def persistent_workers_left_early():
    weight, optimizer = weight_and_optimizer()
    loader = DataLoader(Rows(50), num_workers=1, persistent_workers=True)
    for _ in range(3):
        for _ in itertools.islice(loader, 2):
            train(weight, optimizer)


@loop
def stateful_loader():
    from torchdata.stateful_dataloader import StatefulDataLoader

    weight, optimizer = weight_and_optimizer()
    loader = StatefulDataLoader(Rows(6), 2)
    for _ in range(2):
        for _ in loader:
            train(weight, optimizer)


@loop
def stream_with_a_costly_length():
    class Stream(IterableDataset):
        def __iter__(self):
            return iter(torch.ones(6, 2))

        def __len__(self):
            os._exit(1)

    weight, optimizer = weight_and_optimizer()
    for _ in DataLoader(Stream(), 2):
        train(weight, optimizer)


@loop
def gradients_in_a_worker():
    class Adversarial(Rows):
        def __getitem__(self, index):
            train(*weight_and_optimizer())
            return torch.ones(2)

    weight, optimizer = weight_and_optimizer()
    for _ in DataLoader(Adversarial(4), num_workers=1):
        train(weight, optimizer)


@loop
def sequence_first():
    weight, optimizer = weight_and_optimizer()
    for _ in DataLoader(Rows(9), 3, collate_fn=lambda rows: torch.stack(rows).T):
        train(weight, optimizer)


@loop
def critic_and_generator():
    critic, generator = weight_and_optimizer(), weight_and_optimizer()
    for index, _ in enumerate(DataLoader(Rows(4))):
        train(*critic, value=index)
        if index % 2:
            train(*generator, value=-index)


@loop
def two_optimizers_and_no_loader():
    (first, one), (second, other) = weight_and_optimizer(), weight_and_optimizer()
    for index in range(3):
        backward(first + second, index)
        one.step()
        other.step()


@loop
def optimizers_within_optimizers():
    class Child(torch.optim.SGD):
        def step(self):
            inner.step()
            super().step()

    _, inner = weight_and_optimizer()
    weight, optimizer = weight_and_optimizer(Child)
    for index in range(3):
        train(weight, optimizer, index)


@loop
def a_new_optimizer_each_step():
    for index in range(3):
        train(*weight_and_optimizer(), index)


@loop
def optimizers_in_the_backward_pass():
    pairs = dict([weight_and_optimizer(), weight_and_optimizer()])
    for weight in pairs:
        weight.register_post_accumulate_grad_hook(lambda weight: pairs[weight].step())
    for index in range(3):
        backward(sum(pairs), index)


@loop
def checkpointed_activations():
    weight, optimizer = weight_and_optimizer()
    for index in range(3):
        train(checkpoint(torch.sin, weight, use_reentrant=True), optimizer, index)


@loop
def scaled_with_an_overflow():
    weight, optimizer = weight_and_optimizer()
    scaler = torch.amp.GradScaler("cpu", growth_interval=1)
    for index in range(3):
        optimizer.zero_grad()
        scaler.scale(weight * 0 + index).backward()
        weight.grad += float("inf") if index == 1 else 0
        scaler.step(optimizer)
        scaler.update()


@loop
def discarded_gradients():
    weight, optimizer = weight_and_optimizer()
    for index in range(3):
        backward(weight, 1000)
        train(weight, optimizer, index)


@loop
def sweep():
    os.environ["TRAINMON_ON_DIVERGENCE"] = "stop"
    for _ in range(2):
        weight, optimizer = weight_and_optimizer()
        for step in range(600):
            train(weight, optimizer, 0.1 + 10 * 0.95**step + torch.rand(()) / 100, seconds=1)


@loop
def closures():
    weight, optimizer = weight_and_optimizer(torch.optim.LBFGS)

    def closure():
        optimizer.zero_grad()
        (loss := (weight - 3) ** 2).backward()
        return loss

    for _ in range(2):
        weight.data.zero_()
        optimizer.step(closure)


@loop
def no_backward():
    weight, optimizer = weight_and_optimizer()
    for _ in range(3):
        (weight.grad,) = torch.autograd.grad(weight * 2, weight)
        optimizer.step()


@loop
def past_the_plan():
    os.environ["TRAINMON_TOTAL_STEPS"], os.environ["TRAINMON_TOTAL_EPOCHS"] = "4", "1"
    weight, optimizer = weight_and_optimizer()
    for _ in range(2):
        for _ in DataLoader(Rows(3)):
            train(weight, optimizer)


@loop
def planned_in_epochs():
    os.environ["TRAINMON_TOTAL_EPOCHS"] = "10"
    weight, optimizer = weight_and_optimizer()
    for _ in DataLoader(Rows(5)):
        train(weight, optimizer)


@loop
def past_slurms_deadline():
    os.environ.update(SLURM_JOB_ID="1", SLURM_JOB_END_TIME=str(int(time.time()) + 100), PATH="")
    weight, optimizer = weight_and_optimizer()
    for _ in range(20):
        train(weight, optimizer, seconds=10)


@loop
def variables_that_need_saves():
    os.environ.update(TRAINMON_TIME_LIMIT="1m", TRAINMON_ON_DIVERGENCE="rollback")
    weight, optimizer = weight_and_optimizer()
    for _ in range(20):
        train(weight, optimizer, seconds=10)


@loop
def diverges():
    os.environ["TRAINMON_ON_DIVERGENCE"] = "stop"
    weight, optimizer = weight_and_optimizer()
    for step in range(1, 100):
        train(weight, optimizer, 1.0 if step < 20 else float("nan"), seconds=1)


@loop
def fails_through_sys_exit():
    train(*weight_and_optimizer())
    try:
        raise KeyError("lost")
    except KeyError:
        raise SystemExit(1)  # noqa: B904


@loop
def saliency():
    backward(torch.ones((), requires_grad=True), 1)


@loop
def faulty_watcher():
    class Groups(list):
        def __iter__(self):
            raise ZeroDivisionError

    weight, optimizer = weight_and_optimizer()
    train(weight, optimizer)
    groups = optimizer.param_groups
    optimizer.register_step_post_hook(lambda *_: setattr(optimizer, "param_groups", Groups()))
    for _ in range(3):
        optimizer.param_groups = groups
        train(weight, optimizer)


if __name__ == "__main__":
    for function in LOOPS:
        os.environ["TRAINMON_NAME"] = function.__name__
        process = multiprocessing.get_context("fork").Process(target=function)
        process.start()
        process.join()
        print(function.__name__, process.exitcode, flush=True)
