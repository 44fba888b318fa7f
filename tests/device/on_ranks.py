"""Two real ranks, each with a simulated GPU. Rank 0 prints what each scenario came to."""

import json
import sys
import time

import torch
import torch.distributed as dist
from torch._dynamo.utils import counters  # before the simulation, which it would refuse
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from tests.device.simulation import Gpu, Loader
from tests.support import FakeClock
from trainmon import Recorder


class Optimizer(torch.optim.Optimizer):
    def __init__(self, work):
        super().__init__([torch.zeros(10)], {})
        self.work = work

    def step(self, closure=None):
        if closure:
            closure()
        self.work()


def job(*, slowdown=1, wait=0.0, host_seconds=0.0, syncs=False, with_closure=False):
    """Rank 1 has the trouble. An all-reduce makes each step equally long on both."""
    clock, is_troubled = FakeClock(), dist.get_rank() == 1
    gpu = Gpu(clock, setattr)
    pace = slowdown if is_troubled else 1
    troubled_seconds = 0.9 * slowdown + (wait if syncs else 0)

    def passes():
        gpu.launch(0.9 * pace)
        gpu.launch(0 if is_troubled else troubled_seconds - 0.9)

    def update():
        clock.advance(host_seconds * is_troubled)
        gpu.launch(0.1 * pace)

    optimizer, seen, last = Optimizer(update), 0, None
    loader = Loader(clock, 10**6, lambda index: wait * is_troubled)
    with Recorder(clock=clock, serve=False, progress=False, history=False) as rec:
        for _ in rec.batches(loader):
            if with_closure:
                optimizer.step(passes)
            else:
                passes()
                if host_seconds:
                    gpu.drain()
                optimizer.step()
            gpu.launch(0.1 * (slowdown - pace))  # the wait in the next step's first collective
            if syncs:
                gpu.drain()
            clock.advance(0.001)
            rec.step()
            time.sleep(0.005)
            status = rec.status()
            is_news = status.ranks is not last and status.step > 100
            seen, last = seen + is_news, status.ranks
            if seen == 8:
                result = status.to_json()
                rec.request_stop()
                seen += 1
    return result if dist.get_rank() == 0 else None


def compiled():
    """The compiler's counts after each step, over two runs and after them."""
    clock, counts = FakeClock(), []
    Gpu(clock, setattr)
    weights = []
    for is_watched in (True, False):
        torch.manual_seed(0)
        model = torch.nn.Linear(2, 1)
        weights.append(model.weight)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

        def step(model=model, optimizer=optimizer):
            model(torch.ones(2)).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()

        if not is_watched:
            for _ in range(11):
                step()
            break
        step = torch.compile(step, backend="eager")
        for _ in range(2):
            with Recorder(clock=clock, serve=False, progress=False, history=False) as rec:
                for _ in rec.batches(Loader(clock, 5, lambda index: 1)):
                    step()
                    rec.step()
                    counts.append(counters["frames"]["total"])
        step()
        counts.append(counters["frames"]["total"])
    return {"counts": counts, "same_weights": torch.equal(*weights)}


if __name__ == "__main__":
    dist.init_process_group("gloo", f"file://{sys.argv[1]}", world_size=2, rank=int(sys.argv[2]))
    results = {
        "slow GPU": job(slowdown=2),
        "hidden wait": job(wait=0.7),
        "starving wait": job(wait=0.7, syncs=True),
        "slow launches": job(host_seconds=0.05),
        "closure": job(slowdown=2, with_closure=True),
        "hooks left": len(_global_optimizer_pre_hooks) + len(_global_optimizer_post_hooks),
        "compiled": compiled(),
    }
    print(json.dumps(results))
    dist.barrier()
    dist.destroy_process_group()
