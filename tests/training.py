"""A real recorder on a thread, for the tests that command one."""

import threading
import time
from contextlib import suppress

from tests.support import eventually
from trainmon import Recorder
from trainmon.runtime.directory.layout import RunDirectory


class Training(threading.Thread):
    """A loop that steps until it is stopped, and notes what its callbacks did."""

    def __init__(self, name, **settings):
        super().__init__(daemon=True)
        self.saved, self.evaluated, self.fault = [], [], None
        self.scores = None
        self.may_step, self.is_held = threading.Event(), False
        self.may_step.set()
        self.recorder = Recorder(name, save=self.save, evaluate=self.evaluate, **settings)
        self.folder = RunDirectory().folder(name)

    def __enter__(self):
        self.start()
        eventually(lambda: self.recorder.status().step)
        return self

    def __exit__(self, *exc_info):
        self.fault = None
        self.may_step.set()
        with suppress(RuntimeError):  # it has ended already
            self.recorder.request_stop()
        self.join()

    def run(self):
        with self.recorder:
            while not self.recorder.step(loss=2.0).stop:
                time.sleep(0.01)
                self.is_held = not self.may_step.is_set()
                if self.is_held:
                    self.may_step.wait()

    def save(self, step):
        if self.fault:
            raise self.fault
        self.saved.append(step)
        return f"/ckpt/{step}"

    def evaluate(self, step):
        if self.fault:
            raise self.fault
        self.evaluated.append(step)
        return self.scores
