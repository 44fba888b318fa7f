import json
import subprocess
import sys

import pytest
import torch
import torch.distributed.checkpoint as dcp

from tests.ranks import sharded
from tests.support import eventually, free_port
from trainmon import Checkpoints

# The lowest supported torch has no FSDP2 for CPUs.
KINDS = [("ddp", 2), ("fsdp", 1)] if hasattr(sharded.fsdp, "fully_shard") else [("ddp", 2)]


def torchrun(size, *arguments):
    options = [
        f"--nproc-per-node={size}",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
    ]
    return subprocess.Popen([sys.executable, "-m", "torch.distributed.run", *options, *arguments])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:torch.distributed is ")
@pytest.mark.parametrize(("kind", "resumed_size"), KINDS)
def test_sigterm_saves_and_the_job_resumes_exactly(tmp_path, kind, resumed_size):
    def status(rank):
        return json.loads((tmp_path / f"status-{rank}.json").read_text())

    with torchrun(2, sharded.__file__, tmp_path, kind) as first:
        try:
            eventually(lambda: (tmp_path / "ready").exists() or first.poll(), seconds=200)
        finally:
            first.terminate()
    stopped = [(s["stop_reason"], s["step"], s["unsaved_steps"]) for s in map(status, (0, 1))]
    assert stopped == [("signal", status(0)["step"], 0)] * 2

    assert torchrun(resumed_size, sharded.__file__, tmp_path, kind).wait() == 0
    ended = status(0)
    assert (ended["step"], ended["samples"], ended["restarts"]) == (36, 3 * 96, 1)
    assert ended["counters"]["steps"] == 36 - stopped[0][1]

    model, loader = sharded.build(), sharded.loader_for(0, 1)
    optimizer = sharded.optimizer_for(model)
    for epoch in range(3):
        loader.sampler.set_epoch(epoch)
        for batch in loader:
            sharded.learn(model, optimizer, batch)
    saved = {"model": sharded.build().state_dict()}
    dcp.load(saved, checkpoint_id=Checkpoints(tmp_path / "checkpoints").latest())
    torch.testing.assert_close(saved["model"], model.state_dict())
