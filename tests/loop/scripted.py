"""A user's training script in its many forms, and a job that runs it until it is complete.

Its "weights" are the list of the work done, so a checkpoint shows exactly what it holds.
"""

import copy
import signal
from concurrent.futures import Future
from dataclasses import dataclass, field

from torchdata.stateful_dataloader import StatefulDataLoader

import trainmon
from tests.support import FakeClock

TIME_LIMIT = 1_000_000
REQUESTS = {
    "checkpoint": ("checkpoint", {}),
    "evaluate": ("evaluate", {}),
    "stop": ("stop", {"save": True}),
    "stop unsaved": ("stop", {"save": False}),
}
UPSETS = [*REQUESTS, "signal", "deadline", "kill"]


@dataclass(frozen=True)
class Script:
    batches: int = 3
    accumulation: int = 1
    leftover_step: str = "after the pass"  # or "at the last batch"
    loader: str = "list"  # or "stream", "stateful"
    total_epochs: int | None = 2
    total_steps: int | None = None
    save_every: tuple[str, ...] = ()
    eval_every: tuple[str, ...] = ()
    saves_by: str = "callback"  # or "due"
    evaluates_by: str = "callback"
    save_moments: int = 0  # for how long a save goes on in the background


class Killed(KeyboardInterrupt):
    pass


class Stream:
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


class Write(Future):
    """It needs no thread: it ends when its time is up, or when someone waits for it."""

    def __init__(self, write, moments):
        super().__init__()
        self.write, self.moments = write, moments

    def exception(self, timeout=None):
        if not self.done():
            try:
                self.set_result(self.write())
            except OSError as error:
                self.set_exception(error)
        return super().exception()


@dataclass
class Model:
    work: list = field(default_factory=list)  # each batch, step and epoch body
    evaluations: list = field(default_factory=list)  # the step, and how much work it scored

    @property
    def step(self):
        return self.work.count("step")


class Job:
    """`upsets` says what happens at which moment. A moment is any point in the user's code."""

    def __init__(self, script, upsets=(), failing_saves=()):
        self.script, self.upsets, self.failing_saves = script, dict(upsets), failing_saves
        self.moments = self.saves = 0
        self.disk, self.latest = {}, None
        self.evaluations = []  # like the model's, but no crash takes one back
        self.processes = []

    def run(self):
        while not self.processes or self.processes[-1].ending != "completed":
            assert len(self.processes) < 100, "the job makes no progress"
            self.processes.append(Process(self))
            self.processes[-1].run()
        return self


class Process:
    def __init__(self, job):
        self.job, self.script, self.clock = job, job.script, FakeClock()
        self.model, self.write, self.asked = Model(), None, []
        self.has_stepped = self.has_failed_save = False
        script, items = job.script, list(range(job.script.batches))
        self.loader = {"list": list, "stream": Stream, "stateful": StatefulDataLoader}[
            script.loader
        ](items)
        self.rec = trainmon.Recorder(
            "scripted",
            total_epochs=script.total_epochs,
            total_steps=script.total_steps,
            save=self.save if script.saves_by == "callback" else None,
            evaluate=self.evaluate if script.evaluates_by == "callback" else None,
            save_every=list(script.save_every) or None,
            eval_every=list(script.eval_every) or None,
            time_limit=f"{TIME_LIMIT}s",
            deadline_margin="100s",
            grace_period="1000d",
            serve=False,
            progress=False,
            clock=self.clock,
        )
        # The queue behind HTTP and the mailbox, whose threads would make the moments uncertain.
        self.queue = self.rec._run.requests

    def run(self):
        try:
            with self.rec:
                self.resume()
                self.train()
            self.ending = self.rec.status().stop_reason
        except (Killed, OSError) as error:
            self.ending = type(error).__name__
        self.is_orderly = self.ending not in ("Killed", "OSError")
        self.saved = self.job.disk[self.job.latest][0] if self.job.latest else Model()

    def resume(self):
        if self.job.latest:
            model, loader, recorder = copy.deepcopy(self.job.disk[self.job.latest])
            self.model = model
            self.rec.load_state_dict(recorder)
            if loader:
                self.loader.load_state_dict(loader)

    def train(self):
        rec, script = self.rec, self.script
        for epoch in rec.epochs():
            self.answer(rec.due)
            if rec.due.stop:
                break
            pending = 0
            for batch in rec.batches(self.loader):
                self.model.work.append((epoch, int(batch)))
                self.moment()
                pending += 1
                is_last = batch == script.batches - 1 and script.leftover_step != "after the pass"
                if pending == script.accumulation or is_last:
                    pending = 0
                    self.step()
            if pending:
                self.step()
            if rec.due.stop:
                break
            self.model.work.append(f"body {epoch}")
            self.moment()
            self.answer(rec.due)
        self.answer(rec.due)

    def step(self):
        self.model.work.append("step")
        self.has_stepped = True
        self.answer(self.rec.step())

    def answer(self, due):
        if due.evaluate:
            with self.rec.evaluating():
                self.evaluate(self.model.step)
        if due.save:
            try:
                with self.rec.saving() as saving:
                    result = self.save(self.model.step)
                    setattr(saving, "future" if self.script.save_moments else "path", result)
            except OSError:
                if self.rec.due.stop:
                    raise

    def evaluate(self, step):
        assert step == self.model.step
        scored = []
        for batch in self.rec.batches("ab"):
            scored.append(batch)
            self.moment()
        assert scored == ["a", "b"]
        for record in (self.model.evaluations, self.job.evaluations):
            record.append((step, len(self.model.work)))

    def save(self, step):
        job = self.job
        assert step == self.model.step
        assert self.write is None or self.write.done()
        loader = self.loader.state_dict() if self.script.loader == "stateful" else None
        contents = copy.deepcopy((self.model, loader, self.rec.state_dict()))
        job.saves = number = job.saves + 1

        def write():
            if number in job.failing_saves:
                self.has_failed_save = True
                raise OSError("no space left")
            job.latest = f"save-{number}"
            job.disk[job.latest] = contents
            return job.latest

        self.moment()
        if not self.script.save_moments:
            return write()
        self.write = Write(write, self.script.save_moments)
        return self.write

    def moment(self):
        self.clock.advance(1)
        self.job.moments += 1
        if self.write:
            self.write.moments -= 1
            if self.write.moments == 0:
                self.write.exception()
        upset = self.job.upsets.get(self.job.moments)
        if upset == "kill":
            raise Killed
        if upset in REQUESTS:
            self.asked.append((upset, self.model.step, self.queue.submit(*REQUESTS[upset]).id))
        elif upset == "deadline" and self.may_run_out_of_time:
            self.clock.now = max(self.clock.now, TIME_LIMIT - 100)
        elif upset:
            signal.raise_signal(signal.SIGTERM)

    @property
    def may_run_out_of_time(self):
        """Not where a save or an evaluation would seem to take a whole job's time."""
        is_saving = self.rec.status().phase == "save" or (self.write and not self.write.done())
        return self.has_stepped and not is_saving

    def requests(self):
        """What was asked, at which step, and what came of it."""
        return [(upset, step, self.queue.get(id_)) for upset, step, id_ in self.asked]
