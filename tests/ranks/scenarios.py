"""What each rank does: python -m tests.ranks.scenarios FOLDER SCENARIO[:ARGUMENT...]..."""

import gc
import json
import os
import signal
import socket
import sys
import threading
import time
import weakref
from concurrent.futures import Future
from contextlib import closing, contextmanager, nullcontext
from pathlib import Path
from unittest import mock

import httpx
import torch
import torch.distributed as dist

import trainmon
from tests.ranks.launch import connections
from tests.support import FakeClock, eventually
from trainmon.core.intents import TABLE, Row

RANK = int(os.environ.get("RANK", 0))


class Job:
    """A recorder whose callbacks hold a barrier, as those of sharded models do."""

    def __init__(self, **settings):
        self.actions = []
        callbacks = {"save": self.noting("save"), "evaluate": self.noting("evaluate")}
        self.rec = trainmon.Recorder("job", **{"serve": False} | callbacks | settings)

    def noting(self, name):
        def callback(step):
            self.actions.append([step, name])
            dist.barrier()

        return callback

    def train(self, loader=range(10**6), during=lambda step: None, accumulate=1, **values):
        with self.rec as rec:
            for _ in rec.epochs():
                for index, _ in enumerate(rec.batches(loader), start=1):
                    dist.all_reduce(torch.ones(1))
                    if index % accumulate == 0:
                        during(rec.status().step + 1)
                        rec.step(**values)
        return self.result()

    def result(self, **more):
        return {"actions": self.actions, "status": self.rec.status().to_json(), **more}

    def post(self, route, method="POST", **options):
        headers = {"Authorization": f"Bearer {self.rec.token}"}
        return httpx.request(method, self.rec.url + route, headers=headers, timeout=99, **options)


def straddling_clocks():
    clock = FakeClock()
    job = Job(total_steps=60, save_every="10s", eval_every="17s", clock=clock)
    return job.train(during=lambda step: clock.advance(1.001 if RANK else 0.999))


def signals(*steps):
    def during(step):
        time.sleep(0.02)
        if step == int(steps[RANK]):
            signal.raise_signal(signal.SIGTERM)

    job = Job()
    before = signal.signal(signal.SIGTERM, signal.SIG_IGN)
    result = job.train(during=during)
    signal.signal(signal.SIGTERM, before)
    return result


def nan_on_one_rank(folder, policy, who_has_a_loss):
    """Rank 1's loss is NaN from the 33rd batch for as long as the model has that in its past."""
    torch.manual_seed(0)
    model, is_spoilt = torch.nn.Linear(1, 1), {"so": False}
    replica = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    out = folder / f"{policy}-{who_has_a_loss}"
    state = {"model": model, "optimizer": optimizer, "is_spoilt": is_spoilt}
    settings = {"total_steps": 80, "save_every": "10 steps", "on_divergence": policy}
    job = Job(save=None, state=state, checkpoints=out, **settings)
    with job.rec as rec:
        for batch in rec.batches(range(1, 200)):
            rec._dispatcher.saver.finish()  # or a save under way would put off the next
            loss = replica(torch.ones(1)).square().sum()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            is_spoilt["so"] |= batch == 33
            scalars = {"loss": loss * float("nan") if RANK and is_spoilt["so"] else loss}
            rec.step(**scalars if RANK or who_has_a_loss == "all" else {})
    job.actions = [batch, model.bias.item()]
    return job.result(latest=trainmon.Checkpoints(out).latest().name)


def extension_on_one_rank():
    def extension(run, intents):
        if "probe" in intents:
            job.actions.append([run.position.step, "probe"])
            job.rec.request_stop()
        return {"probe"} if RANK == 1 and run.position.step == 5 else None

    job = Job(log_every="5 steps")
    job.rec._dispatcher.extensions = [extension]
    with mock.patch.dict(TABLE, probe=Row("extension")):
        return job.train(during=lambda step: time.sleep(0.02))


def deadline():
    clock = FakeClock()
    job = Job(time_limit="1h", save_every="10m", clock=clock, save=lambda step: clock.advance(30))
    return job.train(during=lambda step: clock.advance(60)) | {"now": clock.now}


def slow_save_near_the_deadline():
    clock = FakeClock()
    settings = {"time_limit": "1h", "deadline_margin": "60s", "save_every": "130 steps"}
    job = Job(clock=clock, save=lambda step: clock.advance(300), **settings)
    return job.train(during=lambda step: clock.advance(11)) | {"now": clock.now}


def request_met_by_an_epochs_save():
    def during(step):
        clock.advance(5)
        if step == 3:
            job.rec.request_checkpoint()

    clock = FakeClock()
    job = Job(total_epochs=3, save_every="1 epoch", clock=clock)
    return job.train(range(3), during)


def uneven_lists_end_with_the_plan():
    return Job(total_steps=7, eval_every="1 epoch").train(range((7, 10)[RANK]))


def background_last_save():
    def save(step):
        future = Future()
        threading.Timer(0.3 * RANK, future.set_result, [None]).start()
        return future

    with Job(total_steps=1, save=save).rec as rec:
        rec.step()
        return rec.status().unsaved_steps


def leaving_at_different_steps():
    saves = []
    try:
        with Job(save=saves.append).rec as rec:
            for _ in range(5 + RANK):
                rec.step()
    except RuntimeError as error:
        return saves, str(error)
    return None


def http():
    job, replies = Job(serve=True, total_steps=10**6), []

    def operate():
        replies.append(job.post("/schedule?wait=90", "PATCH", json={"eval_every": "7 steps"}))
        eventually(lambda: job.rec.status().counters.evaluations)
        replies.extend(job.post(f"{route}?wait=90") for route in ("/checkpoint", "/stop"))

    operator = threading.Thread(target=operate)
    result = job.train(during=lambda step: step == 1 and RANK == 0 and operator.start())
    if RANK == 0:
        operator.join()
    return result | {"url": job.rec.url, "replies": [reply.json() for reply in replies]}


def steps_turn_slow():
    def during(step):
        clock.advance(0.001 if step <= 300 else 60)
        if step == 302 and RANK == 1:
            job.rec.request_stop()

    clock = FakeClock()
    job = Job(clock=clock)
    return job.train(during=during)


def request_on_every_rank():
    job = Job(total_steps=30)
    return job.train(during=lambda step: job.rec.request_checkpoint() if step == 5 else pause())


def pause():
    time.sleep(0.02)


class Stream:
    def __init__(self, length):
        self.length, self.drawn = length, 0

    def __iter__(self):
        for batch in range(self.length):
            self.drawn += 1
            yield batch


def uneven(first, second, accumulate):
    job, stream, ahead = Job(total_epochs=2), Stream(int((first, second)[RANK])), []
    try:
        job.train(stream, lambda step: ahead.append(stream.drawn), int(accumulate))
    except ValueError as error:
        return {"error": str(error)}
    return job.result(drawn=ahead)


def meetings(kind):
    """How often the ranks wait for each other in a pass of 50 batches."""
    from trainmon.runtime.distributed.group import Group

    purposes, maximum = [], Group.maximum
    Group.maximum = lambda *args, **kw: purposes.append(args[1]) or maximum(*args, **kw)
    Job().train(torch.utils.data.DataLoader(range(50)) if kind == "map" else Stream(50))
    Group.maximum = maximum
    return purposes.count("fetch a batch")


@contextmanager
def group_with(intents):
    from trainmon.core.stragglers import Report
    from trainmon.runtime.distributed.group import Group

    group = Group(intents, finished_steps=int, report=Report, wake_loop=int, per_rank=False)
    with closing(group):
        group.connect()
        yield group


def union():
    with group_with(frozenset) as group:
        names = group.union("act", {"log", f"from {RANK}"})
        group.add_up(0, last=True)
    return sorted(names)


def sockets():
    before = connections()
    with Job().rec:
        return len(connections() - before)


def slurm_job_is_extended(folder, when):
    """The environment has the old end. Slurm's commands are scripts that note who ran them."""
    from trainmon.runtime import slurm

    def extend():
        (own / "new").write_text(f"{now + 10**5}\n")
        (own / "new").replace(own / "end")

    def during(step):
        if (step, when) == (2, "meanwhile"):
            extend()
            eventually(lambda: (job.rec.status().deadline_seconds or 0) > 10**4)
        clock.advance(1 if step < 3 else 100)

    def noting_limits(self, *arguments):
        jobs.append(self)
        return watching(self, *arguments)

    own, now, clock = folder / f"slurm-{when}-{RANK}", int(time.time()), FakeClock()
    own.mkdir()
    old_end = now + (1000 if when == "meanwhile" else 60)
    (own / "end").write_text(f"{old_end}\n")
    if when == "before":
        extend()
    for name, body in {"squeue": f"cat {own}/end", "scontrol": "echo KillWait = 120 sec"}.items():
        (own / name).write_text(f"#!/bin/sh\ntouch {own}/asked\n{body}\n")
        (own / name).chmod(0o755)
    variables = {"SLURM_JOB_ID": "7", "SLURM_JOB_END_TIME": str(old_end)}
    jobs, watching = [], slurm.SlurmJob.watching
    with (
        mock.patch.dict(os.environ, variables, PATH=f"{own}:{os.environ['PATH']}"),
        mock.patch.object(slurm, "pause_seconds", return_value=0.05),
        mock.patch.object(slurm.SlurmJob, "watching", noting_limits),
    ):
        job = Job(total_steps=30, clock=clock, deadline_margin="100s")
        result = job.train(during=during)
    return result | {"asked": (own / "asked").exists(), "grace": jobs[0].grace_seconds}


def closed_group_is_freed():
    def intents():
        return frozenset()

    gc.disable()
    with group_with(intents) as group:
        group.add_up(0, last=True)
    given, closed = weakref.ref(intents), weakref.ref(group)
    del intents
    freed = [given() is None]
    del group
    freed.append(closed() is None)
    gc.enable()
    return freed


def interrupted_while_joining():
    """Ctrl-C comes to one rank at each stage of joining in turn. Returns what that leaves."""
    from trainmon.runtime.distributed.channel import Channel

    def in_use():
        return {*connections(), *threading.enumerate()}

    stages = [(socket.socket, name) for name in ("bind", "accept", "recv", "setsockopt")]
    stages += [(Channel, "gather"), (Channel, "broadcast"), (threading.Thread, "start")]
    stages = [(0, *stage) for stage in stages]
    stages += [(1, socket.socket, name) for name in ("connect", "sendall", "setsockopt", "send")]
    errors, left = [], []
    for rank, owner, name in stages:
        before = in_use()
        ctrl_c = mock.patch.object(owner, name, side_effect=KeyboardInterrupt)
        try:
            with ctrl_c if rank == RANK else nullcontext(), group_with(frozenset):
                pass
        except (KeyboardInterrupt, RuntimeError) as error:
            errors += [error] if rank == RANK else []  # a traceback keeps its frames' sockets alive
        left += map(str, in_use() - before)
    return [type(error).__name__ for error in errors], left


def save_fails_on_one_rank():
    def save(step):
        if (step, RANK) == (2, 1):
            raise OSError("disk full")

    return Job(total_steps=3, save=save, save_every="2 steps").train()


def last_save_fails_on_one_rank():
    try:
        Job(total_steps=3, save=lambda step: 1 / (1 - RANK)).train()
    except (ZeroDivisionError, RuntimeError) as error:
        return str(error)
    return None


def background_save():
    """Rank 0's part is done at once, and rank 1's at step 20."""
    future, reported = Future(), []

    def during(step):
        clock.advance(1)
        if step == (20 if RANK else 2):
            future.set_result(None)
        if job.rec.status().last_checkpoint:
            reported.append(step)

    clock = FakeClock()
    job = Job(total_steps=40, save=lambda step: future, clock=clock)
    with job.rec as rec:
        rec.step()
        with rec.saving() as saving:
            saving.future = future
        for step in range(2, 41):
            dist.all_reduce(torch.ones(1))
            during(step)
            rec.step()
    return reported[0]


def tokens(first, second, distinct):
    clock = FakeClock()
    job = Job(total_steps=10**6, clock=clock, distinct_data=distinct == "distinct" or RANK == 0)
    with job.rec as rec:
        clock.advance(1)
        rec.step(tokens=int(second if RANK else first))
        if RANK == 0:
            eventually(lambda: rec.status().ranks)
        dist.barrier()
    return job.result(stored=rec.state_dict()["tokens"])


def signal_in_evaluation(kind):
    seen = []

    def evaluate(step):
        if kind == "alone" and RANK == 1:
            return signal.raise_signal(signal.SIGTERM)
        for batch in job.rec.batches(range(5000)):
            seen.append(batch)
            if kind == "together":
                dist.all_reduce(torch.ones(1))
            pause()
            if (batch, RANK) == (2, 1):
                signal.raise_signal(signal.SIGTERM)
        return {"score": 1}

    job = Job(evaluate=evaluate, eval_every="3 steps")
    return job.train() | {"seen": len(seen)}


def signal_in_the_loops_own_evaluation():
    job, seen, scores = Job(evaluate=None), [], []
    with job.rec as rec:
        rec.step()
        with rec.evaluating():
            for batch in rec.batches(range(5000)):
                seen.append(batch)
                dist.all_reduce(torch.ones(1))
                pause()
                if (batch, RANK) == (2, 1):
                    signal.raise_signal(signal.SIGTERM)
            scores.append(len(seen))
    return job.result(seen=len(seen), scores=scores)


def straggler():
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
    job = Job(total_steps=25, per_rank_metrics=True)
    with job.rec as rec:
        for _ in rec.batches(range(99)):
            loss = model(torch.ones(4)).sum()
            time.sleep(0.2 * RANK)
            loss.backward()
            rec.step()
    return job.result()


def blocked_fetch(folder):
    def stream():
        yield from range(3)
        if RANK == 1:
            eventually(lambda: (folder / "release").exists(), seconds=200)

    return Job(serve=True, stall_after="1s").train(stream())


def rank_dies():
    """Rank 0 shares no collective with it, so any hang would be trainmon's."""
    with trainmon.Recorder("job", save=lambda step: None, save_every="1s") as rec:
        for step, _ in enumerate(rec.batches(range(10**6))):
            pause()
            rec.step()
            if (step, RANK) == (3, 1):
                if os.fork() == 0:  # stands for a loader's worker, which outlives its rank
                    signal.pause()
                os.kill(os.getpid(), signal.SIGKILL)


def stranded_in_a_save():
    from trainmon.runtime.distributed import group

    def save(step):
        if RANK == 1:
            raise OSError("disk full")
        dist.barrier()

    group.DEADLOCK_SECONDS = 1
    Job(save=save, save_every="2 steps").train()


def error_on_one_rank():
    Job().train(during=lambda step: step == 3 and 1 / (1 - RANK))


def main(folder, scenarios):
    store = "env://" if "MASTER_ADDR" in os.environ else f"file://{folder}/store"
    # Stands for NCCL, which finds its network without the variable.
    interface = os.environ.get("GLOO_SOCKET_IFNAME") or os.environ["USERS_INTERFACE"]
    with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME=interface):
        dist.init_process_group("gloo", store, world_size=int(os.environ["WORLD_SIZE"]), rank=RANK)
    for scenario in scenarios:
        name, *arguments = scenario.split(":")
        print(f"--- {scenario}", file=sys.stderr)
        result = globals()[name](*[folder if a == "folder" else a for a in arguments])
        (folder / f"{scenario}-{RANK}.json").write_text(json.dumps(result))
    dist.barrier()  # the store may live in rank 0
    dist.destroy_process_group()


def fork_ranks(folder):
    """Returns in each rank, with its number. The parent stays to note their exit codes."""
    assert trainmon.Recorder  # loads the package, once for all
    pids = []
    for rank in range(int(os.environ["WORLD_SIZE"])):
        if (pid := os.fork()) == 0:
            return rank
        pids.append(pid)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    codes = [os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in pids]
    (folder / "exit-codes.json").write_text(json.dumps(codes))
    sys.exit()


if __name__ == "__main__":
    if "RANK" not in os.environ:
        RANK = fork_ranks(Path(sys.argv[1]))
    main(Path(sys.argv[1]), sys.argv[2:])
