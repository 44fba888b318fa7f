"""A run whose status a test sets, and a status in which everything is known."""

import dataclasses
import math
import socket

from trainmon.core.requests import Requests
from trainmon.core.status import (
    STEP_BUCKETS_SECONDS,
    Checkpoint,
    Counters,
    Event,
    Finding,
    Ranks,
    RankStatus,
    Status,
)
from trainmon.server.thread import Server

TOKEN = "open-sesame"
SIGNED = {"Authorization": f"Bearer {TOKEN}"}

NEW = Status(name="tiny-gpt", run_id="5f3a", host="node1", timestamp_seconds=1e9, phase="startup")

_RANKS = (RankStatus(0, "node1", 0.0, 0.01), RankStatus(1, "node2", 0.04, 0.03, 0.01, 0.04))
FULL = dataclasses.replace(
    NEW,
    job_id="4711",
    phase="compute",
    findings=(Finding("straggler", 1100, "Rank 1 on node2 is behind."),),
    last_progress_timestamp_seconds=1e9 - 0.25,
    step=1200,
    total_steps=4800,
    epoch=1,
    total_epochs=4,
    progress_ratio=0.25,
    declared_epoch_batches=1300,
    observed_epoch_batches=1190,
    samples=38_400,
    tokens=4_915_200,
    scalars={"loss": 2.5, "grad norm": math.inf, "val/loss": math.nan, "margin": -math.inf},
    seconds_per_step=0.25,
    step_p50_seconds=0.24,
    step_p95_seconds=0.31,
    step_max_seconds=0.5,
    samples_per_second=128.0,
    tokens_per_second=16_384.0,
    mfu_ratio=0.41,
    eta_seconds=950.0,
    eta_low_seconds=920.0,
    eta_high_seconds=1010.0,
    deadline_seconds=3000.0,
    finishes_before_deadline=True,
    elapsed_seconds=70.0,
    phase_seconds={"startup": 9, "data": 4, "compute": 46, "evaluate": 6, "save": 3, "other": 2},
    schedule={"save_every": "30s", "eval_every": "100 steps", "log_every": None},
    save_interval_seconds=30.0,
    last_checkpoint=Checkpoint(1120, "/runs/step-1120", 1e9 - 21, 1.5),
    last_good_checkpoint=Checkpoint(1120, "/runs/step-1120", 1e9 - 21, 1.5),
    unsaved_steps=80,
    unsaved_seconds=20.0,
    last_evaluation_seconds=3.5,
    restarts=2,
    redone_steps=17,
    downtime_seconds=45.0,
    goodput_ratio=0.72,
    world_size=2,
    ranks=Ranks(_RANKS[1], 0.01, 0.02, 0.03, _RANKS),
    host_memory_bytes=2**30,
    device_allocated_bytes=2**33,
    device_reserved_bytes=2**34,
    device_starved_ratio=0.02,
    device_utilization_ratio=0.97,
    device_power_watts=612.5,
    device_temperature_celsius=71.0,
    device_clock_ratio=0.9,
    device_throttle_reasons=("sw_power_cap",),
    counters=Counters(
        steps=200,
        samples=6400,
        tokens=819_200,
        step_seconds=50.0,
        step_buckets=tuple(150 * (le > 0.25) + 50 * (le > 0.5) for le in STEP_BUCKETS_SECONDS),
        checkpoints={"time": 1, "request": 1},
        checkpoint_failures=1,
        evaluations=2,
        allocator_retries=3,
    ),
    events=(Event("save", 1120, 1e9 - 21, "saved step 1120"),),
)


class FakeRun:
    def __init__(self, status=FULL):
        self.status = status
        self.requests = Requests()

    def change(self, **fields):
        self.status = dataclasses.replace(self.status, **fields)

    def server(self, host="127.0.0.1", port=0, token=TOKEN):
        return Server(
            lambda: self.status,
            self.requests,
            host=host,
            port=port,
            token=token,
            token_hint="/runs/token on node1",
        )


def connect(server, data=b""):
    """A raw connection, on which `data` has been sent."""
    connection = socket.create_connection(("127.0.0.1", server.port), timeout=60)
    connection.sendall(data)
    return connection


def read_to_end(connection):
    with connection, connection.makefile("rb") as stream:
        return stream.read()


def raw_request(line, *headers):
    return "\r\n".join([f"{line} HTTP/1.1", "Host: localhost", *headers, "", ""]).encode()


def raw_command(target):
    return raw_request(f"POST {target}", f"Authorization: Bearer {TOKEN}", "Connection: close")
