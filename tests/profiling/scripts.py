"""What runs in fresh processes: python -m tests.profiling.scripts FOLDER NAME..."""

import json
import os
import random
import signal
import sys
import time
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

import trainmon
from tests.profiling.support import MATRIX, ask, work

RANK = int(os.environ.get("RANK", 0))


def outcome(request):
    done = request()
    profile = done.profile and vars(done.profile) | {
        "operators": [operator.name for operator in done.profile.operators]
    }
    return vars(done) | {"profile": profile}


def training():
    """The first profile of the process, which loads all that it needs."""

    def train(is_profiled):
        for seed in (torch.manual_seed, random.seed, np.random.seed):
            seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Dropout())
        with trainmon.Recorder(total_steps=10) as rec:
            for step in rec.steps():
                if step == 3 and is_profiled:
                    request = ask(rec)
                model(torch.randn(4, 8)).square().sum().backward()
                for parameter in model.parameters():
                    parameter.data -= random.random() * parameter.grad / 100
                rec.step()
        assert not is_profiled or request().state == "done"
        draws = [torch.rand(1).item(), random.random(), np.random.rand()]
        return [model[0].weight.tolist(), draws]

    plain = train(False)
    loaded = sorted(name for name in sys.modules if name.startswith("trainmon.profiling."))
    return {"loaded": loaded, "plain": plain, "profiled": train(True)}


def compiled():
    from torch._dynamo.utils import counters

    graphs, model = [], torch.nn.Linear(8, 8)

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    def figures():
        return [len(graphs), counters["frames"]["total"], sum(counters["graph_break"].values())]

    with trainmon.Recorder(serve=False) as rec:
        batches = rec.batches([torch.ones(8)] * 20)

        @torch.compile(backend=backend)
        def step():
            loss = model(next(batches)).sum()
            rec.step()
            return loss

        for _ in range(5):
            step()
        before, request = figures(), ask(rec)
        for _ in range(10):
            step()
    return {"before": before, "after": figures(), "request": outcome(request)}


def ranges_across_profiles():
    requests = []
    with trainmon.Recorder(serve=False) as rec:
        for _ in range(6):
            with torch.profiler.record_function("epoch"):
                for step in range(5):
                    if step == 3:
                        requests.append(ask(rec, steps=3))
                    for _ in range(200):
                        work()
                    rec.step()
    return [request().state for request in requests]


def compiled_call_across_profiles():
    requests = []
    with trainmon.Recorder(serve=False) as rec:

        @torch.compiler.disable
        def steps():
            for step in range(5):
                if step == 3:
                    requests.append(ask(rec, steps=3))
                for _ in range(200):
                    work()
                rec.step()

        @torch.compile(backend="eager")
        def epoch(x):
            x = x + 1
            steps()
            return x * 2

        for _ in range(6):
            epoch(torch.ones(2))
    return [request().error for request in requests]


def job(during, **settings):
    """Rank 1 alone computes a tanh."""
    flags, saves = [], []

    def save(step):
        saves.append(step)
        dist.barrier()

    with trainmon.Recorder("job", serve=False, save=save, **settings) as rec:
        for _ in rec.batches(range(10**6)):
            during(rec, rec._run.position.step + 1)
            dist.all_reduce(MATRIX.tanh() if RANK else work())
            if rec._run.is_profiled:
                flags.append(rec._run.position.step + 1)
            rec.step()
            time.sleep(0.002)
    return {"profiled": flags, "saves": saves, "status": rec.status().to_json()}


def in_turn(*orders, during=lambda rec: None, **settings):
    """Asks for each when the one before is over, and then stops."""
    requests = []

    def ask_next(rec, step):
        during(rec)
        if RANK == 0 and not (requests and requests[-1]().is_open):
            if len(requests) < len(orders):
                requests.append(ask(rec, **orders[len(requests)]))
            else:
                rec.request_stop()

    return job(ask_next, **settings) | {"requests": list(map(outcome, requests))}


def each_rank():
    return in_turn({"rank": 1, "steps": 3}, {"rank": 2}, {"rank": 0, "steps": 4})


def collective_across_the_end():
    group, pending = dist.new_group(), []

    def during(rec):
        if RANK == 0 and rec._run.is_profiled and not pending:
            pending.append(dist.all_reduce(torch.ones(1), group=group, async_op=True))

    result = in_turn({"steps": 2}, during=during)
    (pending or [dist.all_reduce(torch.ones(1), group=group, async_op=True)])[0].wait()
    return result


def own_profiler_on_rank_1():
    with torch.autograd.profiler.profile(enabled=RANK == 1, use_kineto=True):
        return in_turn({"rank": 1}, {"rank": 0})


def own_profiler_starts_on_rank_1():
    def during(rec):
        if RANK == 1 and rec._run.is_profiled:
            with torch.profiler.profile():
                work()

    return in_turn({"rank": 1, "steps": 100}, during=during)


def stopped_meanwhile():
    def during(rec):
        if rec._run.is_profiled:
            time.sleep(0.05)
            if RANK == 0:
                rec.request_stop()

    return in_turn({"rank": 1, "steps": 100}, during=during)


def signal_on_rank_0_while_rank_1_exports():
    from trainmon.profiling import capture

    def hang(*_):
        os.kill(pids[0], signal.SIGTERM)
        time.sleep(3600)

    pids = [None, None]
    dist.all_gather_object(pids, os.getpid())
    real, capture.write_trace, capture.WRITE_SECONDS = capture.write_trace, hang, 3600
    result = in_turn({"rank": 1, "steps": 1})
    capture.write_trace = real
    return result


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    if size := int(os.environ.get("WORLD_SIZE", 0)):
        dist.init_process_group("gloo", f"file://{folder}/store", world_size=size, rank=RANK)
    for name in sys.argv[2:]:
        (folder / f"{name}-{RANK}.json").write_text(json.dumps(globals()[name]()))
    if size:
        dist.barrier()
        dist.destroy_process_group()
