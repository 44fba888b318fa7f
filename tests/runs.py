"""Statuses, and run folders made to look as another host or another day would leave them."""

import json
import os
import time

from trainmon.core.status import Status

URL = "http://127.0.0.1:18666"


def a_status(**fields):
    required = {"name": "gpt", "run_id": "0" * 32, "host": "node1", "phase": "compute"}
    return Status(**{**required, "timestamp_seconds": time.time(), **fields})


def change_owner(folder, **fields):
    (claim,) = folder.glob("claim-*.json")
    claim.write_text(json.dumps({**json.loads(claim.read_text()), **fields}))


def age(folder, seconds):
    then = time.time() - seconds
    for path in folder.iterdir():
        os.utime(path, (then, then))
