"""What the tests of both frameworks share."""

import itertools
import math
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
from importlib.metadata import version

import pytest
import torch
from packaging.version import Version


def is_before(package, release):
    return Version(version(package)) < Version(release)


def since(release):
    """For a test of something that older versions of Lightning don't have or do."""
    return pytest.mark.skipif(is_before("lightning", release), reason=f"new in Lightning {release}")


def terminate():
    os.kill(os.getpid(), signal.SIGTERM)


def terminate_with_workers():
    """From outside, as Slurm and torchrun do: a worker obeys a SIGTERM from its own trainer."""
    workers = [child.pid for child in multiprocessing.active_children() if child.daemon]
    assert workers
    sender = f"import os\nfor pid in {[os.getpid(), *workers]}: os.kill(pid, {signal.SIGTERM:d})"
    subprocess.run([sys.executable, "-S", "-c", sender], check=True)


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def is_killed(work):
    """Does `work` in a forked process, which has the frameworks imported already."""
    child = multiprocessing.get_context("fork").Process(target=work)
    child.start()
    child.join()
    assert child.exitcode in (0, -signal.SIGKILL)
    return child.exitcode != 0


def kill_at_change(folder, number):
    """Kills this process at its `number`th change to `folder`, counted from now.

    A file that torch saves or that Lightning moves in from TMPDIR is then left half written.
    """
    changes, plain_save, plain_move = itertools.count(1), torch.save, shutil.move

    def is_due(path):
        return str(path).startswith(str(folder)) and next(changes) == number

    def before(event, args):
        is_write = event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR)
        is_change = is_write or event in ("os.rename", "os.remove", "shutil.rmtree")
        if is_change and is_due(args[0]):
            kill()

    def tear(path):
        os.truncate(path, os.stat(path).st_size // 2)  # noqa: PTH116
        kill()

    def save(data, path, **kwargs):
        plain_save(data, path, **kwargs)
        if is_due(path):
            tear(path)

    def move(source, path):
        plain_move(source, path)
        if not str(source).startswith(str(folder)) and is_due(path):
            tear(path)

    sys.addaudithook(before)
    torch.save, shutil.move = save, move


def warnings(status):
    return [event.text for event in status.events if event.kind == "warning"]


def curve(*, nan=(), high=()):
    """A steady loss, but for those steps."""
    return lambda step: math.nan if step in nan else 50.0 if step in high else 1 + step % 3 / 100


class ScriptedJob:
    """Notes at which steps a framework acts, and calls `at[step]` in the middle of that step."""

    def __init__(self, callback_type, settings):
        """With no settings, trainmon is left out."""
        self.callback = None if settings is None else callback_type(**{"serve": False, **settings})
        self.clock = (settings or {}).get("clock")
        self.at, self.at_evaluation_batch, self.statuses = {}, {}, {}
        self.trained, self.saves, self.evaluations, self.evaluation_batches = [], [], [], 0
        self.epoch_ends, self.scores, self.draws, self.modes = [], [], [], []
        self.resuming = {}
        self.curve = None  # gives a step's loss, in place of the model's

    @property
    def recorder(self):
        return self.callback.recorder

    def latest(self):
        return self.callback.latest(self.trainer)

    def carry_on(self):
        """The one line that resumes."""
        return self.train(**{self.RESUME: self.latest()})

    def look_after(self, step):
        """Keeps the status as it is during the next step."""
        self.at[step + 1] = lambda: self.statuses.update({step: self.recorder.status()})

    def spend(self, seconds):
        if self.clock:
            self.clock.advance(seconds)

    def in_step(self, step):
        self.spend(1)
        self.trained.append(step)
        self.draws.append(torch.rand(1).item())
        self.at.pop(step, lambda: None)()

    def shown(self, loss, step):
        """The gradients stay those of the real loss, as where a scaler skips an overflow."""
        return loss - loss.detach() + self.curve(step) if self.curve else loss

    def ruin_weights(self):
        for parameter in self.model.parameters():
            parameter.data.fill_(math.nan)

    def in_evaluation_batch(self):
        self.spend(10)
        torch.rand(1)
        self.evaluation_batches += 1
        self.at_evaluation_batch.pop(self.evaluation_batches, lambda: None)()

    def in_evaluation_end(self, step, score):
        self.evaluations.append(step)
        self.scores.append(score)

    def weights(self):
        return [p.detach().flatten().tolist() for p in self.model.parameters()]
