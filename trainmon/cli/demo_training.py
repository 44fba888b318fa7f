"""The demo's training loop: an example of how to use trainmon, on one process or many."""

import math
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from trainmon import Checkpoints, Recorder
from trainmon.cli.demo_data import TextHash, loaders
from trainmon.cli.demo_model import ByteTransformer

PEAK_LEARNING_RATE, WARMUP_STEPS = 5e-3, 100


def train(text: bytes, output: Path, workers: int, diverge_at: int | None, **settings: Any) -> int:
    """Trains on from the latest checkpoint in `output`, and returns the exit code."""
    with distributed() as (device, rank, world_size):
        training, held_out = loaders(text, workers, rank, world_size)

        torch.set_num_threads(1)  # with more, a model this small crawls when the cores are busy
        torch.manual_seed(0)
        model = ByteTransformer().to(device)
        optimizer = torch.optim.AdamW(model.parameters(), PEAK_LEARNING_RATE)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, warm_up_then_decay)
        replica = DistributedDataParallel(model) if world_size > 1 else model
        if diverge_at:
            spoil_one_batch(model, lambda: scheduler.last_epoch + 1 == diverge_at)

        @torch.no_grad()
        def evaluate(step: int) -> dict[str, torch.Tensor]:
            total, samples = torch.zeros((), device=device), 0
            for inputs, targets in rec.batches(held_out):
                total += model(inputs.to(device), targets.to(device)) * len(inputs)
                samples += len(inputs)
            return {"eval_loss": total / samples}

        with Recorder(
            state={
                "model": model,
                "optimizer": optimizer,
                "scheduler": scheduler,
                "text_hash": TextHash(text),
            },
            checkpoints=Checkpoints(output, best="min eval_loss"),
            evaluate=evaluate,
            flops_per_token=model.flops_per_token(),
            **settings,
        ) as rec:
            for _ in rec.epochs():
                for inputs, targets in rec.batches(training):
                    loss = replica(inputs.to(device), targets.to(device))
                    optimizer.zero_grad()
                    loss.backward()
                    optimizer.step()
                    [learning_rate] = scheduler.get_last_lr()
                    scheduler.step()
                    rec.step(
                        samples=len(inputs),
                        tokens=inputs.numel(),
                        loss=loss,
                        learning_rate=learning_rate,
                    )
        return rec.exit_code


def warm_up_then_decay(steps_done: int) -> float:
    """It needs no end, so a finished run can be taken further."""
    warmth = (steps_done + 1) / WARMUP_STEPS
    return float(min(warmth, warmth**-0.5))


def spoil_one_batch(model: torch.nn.Module, is_time: Callable[[], bool]) -> None:
    """Its gradients turn every weight into NaN."""

    def spoil(module: object, inputs: object, loss: torch.Tensor) -> torch.Tensor:
        if not (is_time() and loss.requires_grad):
            return loss
        hook.remove()
        return loss * math.nan

    hook = model.register_forward_hook(spoil)


@contextmanager
def distributed() -> Iterator[tuple[torch.device, int, int]]:
    """Joins the other ranks under torchrun. Yields the device, the rank and the number of ranks."""
    device = torch.device("cpu")
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if torch.cuda.is_available() and torch.cuda.device_count() >= local_ranks:
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
    if not dist.is_torchelastic_launched():
        yield device, 0, 1
        return
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    yield device, dist.get_rank(), dist.get_world_size()
    dist.destroy_process_group()  # not after an error: it may wait for a rank that is stuck
