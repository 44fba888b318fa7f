"""Runs as they lie in the run directory, for a ui to find."""

import secrets
import time
from dataclasses import replace

from tests.runs import a_status, change_owner
from trainmon.runs.observation import key_without_history
from trainmon.runtime.directory.rundir import RunFolder


class Published:
    """A process without a history, whose status the test writes."""

    def __init__(self, name, like=None, **fields):
        self.folder = RunFolder.claim(name)
        self.status = replace(like or a_status(), name=name, run_id=secrets.token_hex(16))
        self.change(**fields)

    @property
    def key(self):
        return key_without_history(self.status.run_id, self.status.name)

    def change(self, **fields):
        self.status = replace(self.status, **fields)
        self.folder.publish(self.status)
        return self

    def end(self, reason="completed", **fields):
        ended = {"phase": "ended", "stop_reason": reason, "timestamp_seconds": time.time()}
        self.status = replace(self.status, **ended | fields)
        self.folder.close(self.status)
        return self

    def kill(self):
        change_owner(self.folder.path, started_seconds=-100.0)
        return self
