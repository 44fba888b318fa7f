"""One of two DDP ranks. It plays every scenario, so that the frameworks are imported only once.

Usage: python -m tests.integrations.ranks FOLDER, with the variables that torchrun would set.
"""

import gc
import json
import os
import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from unittest import mock

import psutil
import torch
import torch.distributed as dist
from fsspec.implementations.local import LocalFileSystem

from tests.integrations import lightning_support as pl
from tests.integrations import trainer_support as hf
from tests.integrations.support import curve, is_before, terminate, terminate_with_workers, warnings
from tests.support import FakeClock

RANK = int(os.environ["RANK"])
LONG = 100_000  # steps that no scenario reaches: ranks take a moment to agree

trainer_job = partial(hf.job, ddp_backend="gloo")
lightning_job = partial(pl.job, strategy="ddp", devices=2)


def skewed_clock():
    """Rank 1's runs three times as fast."""
    clock = FakeClock()
    clock.advance = lambda seconds: FakeClock.advance(clock, seconds * (1 + 2 * RANK))
    return clock


def skewed_timers(make_job, folder):
    settings = {"clock": skewed_clock(), "save_every": "25s", "eval_every": "40s"}
    return make_job(folder, settings, accumulation=2, evaluation=2, max_steps=24)


def signal_to_one_rank_with_workers(make_job, folder):
    job = make_job(folder, {}, accumulation=2, workers=2, max_steps=LONG)
    if RANK == 1:
        job.at[2] = terminate_with_workers
    return job


def resume(make_job, folder):
    folder = folder.with_name("signal_to_one_rank_with_workers")
    job = make_job(folder, {}, accumulation=2, max_steps=LONG)
    [step] = job.checkpoints()
    if RANK == 0:
        job.at[step + 1] = job.recorder.request_stop
    job.resuming = {job.RESUME: job.latest()}
    return job


def resume_where_one_rank_sees_nothing(make_job, folder):
    """As on a network file system whose listing is stale."""
    make_job(folder, {"total_steps": 2}, max_steps=4).train()
    job = make_job(folder, {"save_every": "1 step"}, max_steps=4, keep=1)
    with ExitStack() as stack:
        if RANK == 1:
            stack.enter_context(mock.patch("os.scandir", side_effect=FileNotFoundError))
            stack.enter_context(mock.patch.object(LocalFileSystem, "isdir", return_value=False))
        job.resuming = {job.RESUME: job.latest()}
    return job


def new_run_that_overwrites(make_job, folder):
    make_job(folder, {"save_every": "2 steps"}, max_steps=4).train()
    make_job(folder, {"total_steps": 2}, max_steps=3).train()
    job = make_job(folder, {}, max_steps=3)
    job.resuming = {job.RESUME: job.latest()}
    return job


def signal_in_an_evaluation(make_job, folder):
    job = make_job(folder, {}, evaluation=20_000, own_evaluations=3, max_steps=LONG)
    if RANK == 1:
        job.at_evaluation_batch[2] = terminate
    return job


def resume_with_that_evaluation(make_job, folder):
    folder = folder.with_name("signal_in_an_evaluation")
    job = make_job(folder, {"total_steps": 7}, evaluation=2, own_evaluations=3, max_steps=LONG)
    job.resume_from(3)
    return job


def counts(make_job, folder):
    tokens = {"include_num_input_tokens_seen": "all"} if make_job is trainer_job else {}
    return make_job(folder, {}, accumulation=2, max_steps=6, **tokens)


def stream_that_runs_out(make_job, folder):
    if make_job is trainer_job:  # rank 0 reads for both
        return make_job(
            folder, {}, data=hf.Stream(iter(hf.examples(16))), accumulation=2, max_steps=50
        )
    data = pl.Stream(iter(pl.rows(10 if RANK == 0 else 7)))
    return make_job(folder, {}, data=data, accumulation=2, max_steps=50)


def uneven_streams_that_overstate_their_length(make_job, folder):
    data = pl.SizedStream(7 if RANK == 0 else 5, declares=10)
    return make_job(folder, {}, data=data, max_epochs=2)


def save_that_fails_on_rank_0(make_job, folder):
    job = make_job(folder, {"save_every": "2 steps"}, max_steps=4)
    if RANK == 0:
        job.block_save(2)
    return job


def own_validation_timer(make_job, folder):
    settings = {"clock": skewed_clock()}
    return make_job(
        folder, settings, evaluation=2, val_check_interval={"seconds": 20}, max_steps=24
    )


def nan_on_rank_1(make_job, folder):
    job = make_job(folder, {}, own_saves=2, keep=1, max_steps=12)
    job.curve = curve(nan=range(5, 13) if RANK == 1 else ())
    return job


def lone_overflow_on_rank_1(make_job, folder):
    job = make_job(folder, {}, own_saves=4, max_steps=7)
    job.curve = curve(nan=[4] if RANK == 1 else ())
    return job


def blow_up(make_job, folder, steps=160, **settings):
    job = make_job(folder, settings, own_saves=10, keep=1, max_steps=steps)
    job.curve = curve(high=range(135, LONG))
    return job


def blow_up_across_a_resume(make_job, folder):
    first = blow_up(make_job, folder)
    first.at[141] = terminate
    first.train()
    dist.barrier()
    job = blow_up(make_job, folder, LONG, on_divergence="stop")
    job.resuming = {job.RESUME: job.latest()}
    return job


def play(scenario, make_job, folder):
    job = scenario(make_job, folder / scenario.__name__)
    status = job.train()
    dist.barrier()
    good, latest = status.last_good_checkpoint, job.latest()
    dist.barrier()
    return {
        "good": good and [good.step, good.path and Path(good.path).exists(), good.path == latest],
        "step": status.step,
        "stop_reason": status.stop_reason,
        "first_step": job.trained[0],
        "saves": job.saves,
        "evaluations": job.evaluations,
        "evaluation_batches": job.evaluation_batches,
        "checkpoints": job.checkpoints(),
        "weights": job.weights(),
        "own": {
            "run_id": status.run_id,
            "restarts": status.restarts,
            "samples": status.samples,
            "tokens": status.tokens,
            "scalars": list(status.scalars),
            "failures": status.counters.checkpoint_failures,
            "warnings": warnings(status),
        },
    }


def main(folder):
    gc.freeze()
    dist.init_process_group("gloo")
    # On several CPU ranks, an older Trainer loads the optimizer to a device that torch refuses.
    torch.serialization.register_package(
        11, lambda storage: None, lambda storage, device: storage if device == "cpu:0" else None
    )
    shared = [
        skewed_timers,
        signal_to_one_rank_with_workers,
        resume,
        resume_where_one_rank_sees_nothing,
        new_run_that_overwrites,
        signal_in_an_evaluation,
        resume_with_that_evaluation,
        counts,
        stream_that_runs_out,
        save_that_fails_on_rank_0,
        nan_on_rank_1,
        lone_overflow_on_rank_1,
        blow_up_across_a_resume,
    ]
    of_lightning = [uneven_streams_that_overstate_their_length]
    if not is_before("lightning", "2.6"):
        of_lightning.append(own_validation_timer)
    results = {
        name: {s.__name__: play(s, make_job, folder / name) for s in scenarios}
        for name, make_job, scenarios in (
            ("transformers", trainer_job, shared),
            ("lightning", lightning_job, [*shared, *of_lightning]),
        )
    }
    gc.collect()
    results["workers_left"] = len(psutil.Process().children())
    (folder / f"rank-{RANK}.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
