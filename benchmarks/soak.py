"""Trains with every feature in use, and checks that memory, threads and descriptors stay flat.

Usage: python benchmarks/soak.py [SECONDS]   (default: 3600)

A much shorter run fails: memory steps up when the history's first log is sealed, after ten minutes.
"""

import contextlib
import logging
import math
import os
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import psutil
import torch
from http_client import fetching

import trainmon

SAMPLES = 10
MEMORY_GROWTH_ALLOWED_MIB = 4
READS = "/metrics", "/status", "/history", "/curves", "/events", "/stacks", "/missing"
SPOILT_SAMPLES = 0, 1, 5  # after each of these the weights become NaN, and the run rolls back


@contextlib.contextmanager
def receiving(used: Counter) -> Iterator[str]:
    """Takes notifications and pushes on loopback, and counts them by their path."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            self.rfile.read(int(self.headers["Content-Length"]))
            used[self.path.strip("/")] += 1
            self.send_response(200)
            self.end_headers()

        def log_message(self, *_: object) -> None:
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


def measure() -> tuple[float, int, int]:
    process = psutil.Process()
    memory = process.memory_info()
    # Without the libraries' code, which the kernel loads and drops as it sees fit.
    return (memory.rss - memory.shared) / 2**20, process.num_threads(), process.num_fds()


def soak(folder: Path, seconds: float, used: Counter) -> list[tuple[float, int, int]]:
    model, samples = torch.nn.Linear(8, 1), []
    optimizer = torch.optim.Adam(model.parameters())
    loader = torch.utils.data.DataLoader(torch.randn(32_000, 8), batch_size=32, shuffle=True)
    with contextlib.ExitStack() as stack:
        address = stack.enter_context(receiving(used))
        rec = trainmon.Recorder(
            "soak",
            total_steps=10**12,
            state={"model": model, "optimizer": optimizer},
            checkpoints=trainmon.Checkpoints(folder, best="min score"),
            evaluate=lambda step: {"score": 1 / step},
            save_every="5s",
            time_limit="7d",
            on_divergence="rollback",
            notify=f"json://{address}/notifications",
            push=f"http://{address}/pushes",
            port=0,
            progress=False,
        )
        stack.enter_context(rec)
        loads = [(route, "--pause=0.5") for route in READS]
        loads += [(route, "--post", "--pause=0.2") for route in ("/checkpoint", "/evaluate")]
        loads += [("/profile", "--post", "--reconnect", f"--pause={seconds / 40}")]
        answers = [stack.enter_context(fetching(rec.url + r, rec.token, *o)) for r, *o in loads]
        began = time.monotonic()
        for _ in rec.epochs():
            for batch in rec.batches(loader):
                loss = (model(batch) - batch[:, :1].sin()).square().mean()
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                rec.step(loss=loss, samples=32)
                if SAMPLES * (time.monotonic() - began) > seconds * (len(samples) + 1):
                    if len(samples) in SPOILT_SAMPLES:
                        model.weight.data.fill_(math.nan)
                    samples.append(measure())
                    print("{:.1f} MiB, {} threads, {} descriptors".format(*samples[-1]), flush=True)
                    if len(samples) == SAMPLES:
                        rec.request_stop()
    status = rec.status()
    used.update(steps=status.counters.steps, saves=sum(status.counters.checkpoints.values()))
    used.update(evaluations=status.counters.evaluations, redone_steps=status.redone_steps)
    used.update(answers=sum(map(len, answers)), kept_traces=len([*folder.parent.rglob("*.gz")]))
    return samples[:SAMPLES]


if __name__ == "__main__":
    logging.getLogger("trainmon").setLevel(logging.WARNING)
    torch.set_num_threads(1)
    used = Counter(notifications=0, pushes=0)
    with tempfile.TemporaryDirectory() as os.environ["TRAINMON_DIR"]:
        seconds = float(sys.argv[1]) if sys.argv[1:] else 3600
        samples = soak(Path(os.environ["TRAINMON_DIR"], "checkpoints"), seconds, used)
    print(", ".join(f"{count} {name.replace('_', ' ')}" for name, count in used.items()))
    # The least of several, since a sample may catch a file that is open for a moment.
    early, late = (
        [min(c) for c in zip(*part, strict=True)] for part in (samples[2:5], samples[-3:])
    )
    is_flat = (
        late[0] - early[0] < MEMORY_GROWTH_ALLOWED_MIB
        and late[1] <= early[1]
        and late[2] <= early[2]
    )
    if not all(used.values()):
        sys.exit("a feature was never used")
    sys.exit(0 if is_flat else "something grew")
