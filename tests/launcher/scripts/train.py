"""An ordinary script, with dropout, shuffling and workers, that prints all that it has learnt."""

import argparse
import itertools
import logging
import os
import sys
import time

os.environ["OMP_NUM_THREADS"] = "1"  # which counts only before the import

import torch
import torch.distributed as dist


def train(options):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(4, 1))
    if dist.is_initialized():
        model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.Adam(model.parameters())
    loader = torch.utils.data.DataLoader(
        torch.randn(40, 4), 4, shuffle=True, num_workers=options.workers
    )

    def step(batch):
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()

    if options.compile:
        step = torch.compile(step, backend="aot_eager")
    for epoch in range(options.epochs) if options.epochs else itertools.count():
        for batch in loader:
            step(batch)
            time.sleep(0 if options.epochs else 0.01)
        if options.epochs and not (dist.is_initialized() and dist.get_rank()):
            logging.info("epoch %d: %s", epoch, [p.tolist() for p in model.parameters()])


def as_rank(rank, options):
    dist.init_process_group("gloo", f"file://{options.spawn}", rank=rank, world_size=2)
    exec(options.first)
    train(options)
    dist.destroy_process_group()


logging.basicConfig(stream=sys.stdout, level=logging.INFO)

if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--epochs", type=int, default=3, help="0 for no end")
    parser.add_argument("--workers", type=int, default=0)
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--spawn", help="a file at which two ranks meet")
    parser.add_argument("--first", default="", help="a statement for spawned ranks")
    parser.add_argument("--then", default="", help="a statement")
    options = parser.parse_args()
    if options.spawn:
        torch.multiprocessing.spawn(as_rank, (options,), nprocs=2)
    else:
        if "RANK" in os.environ:
            dist.init_process_group("gloo")
        train(options)
    print(torch.get_num_threads(), torch.rand(()).item())
    exec(options.then)
