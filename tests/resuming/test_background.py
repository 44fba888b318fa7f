import mmap
import threading
import weakref
from unittest.mock import Mock

import pytest
import torch

from tests.resuming.conftest import bias_in, counter
from tests.support import eventually
from trainmon import Checkpoints
from trainmon.resuming.staging import Staging
from trainmon.runtime import memory


@pytest.fixture
def slow_disk(monkeypatch):
    """No file is written until `is_open` is set. `biases` has those that were handed over."""

    def save(root, file):
        if "bias" in root:
            save.biases.append(weakref.ref(root["bias"]))
            assert save.is_open.wait(60)
        plain(root, file)

    plain, save.is_open, save.biases = torch.save, threading.Event(), []
    monkeypatch.setattr(torch, "save", save)
    return save


def test_training_goes_on_beside_one_copy_that_it_cannot_change(recorder, out, slow_disk):
    model, extra = counter(), {"seen": []}
    state, checkpoints = {"model": model, "extra": extra}, Checkpoints(out, keep=None)
    with recorder(state, checkpoints=checkpoints, save_every="1 steps", total_steps=6) as rec:
        for step in rec.steps():
            model.bias.data += 1
            extra["seen"].append(step)
            if step == 5:
                assert len(eventually(lambda: slow_disk.biases)) == 1
                assert (rec.status().save_in_flight, checkpoints.latest()) == (True, None)
                slow_disk.is_open.set()
            rec.step()
    assert [bias_in(path) for path in sorted(out.iterdir())] == [1, 6]
    assert torch.load(out / "step-00000001/extra.pt", weights_only=True) == {"seen": [0]}
    assert [copy() for copy in slow_disk.biases] == [None, None]


def test_without_room_for_a_copy_the_save_blocks(recorder, out, monkeypatch, caplog):
    monkeypatch.setattr(memory, "spare_bytes", lambda: 100)
    with recorder({"model": counter()}, save_every="1 steps") as rec:
        for step in (1, 2):
            rec.step()
            assert rec.status().last_checkpoint.step == step
    assert caplog.text.count("no room for a copy") == 1


def test_a_value_that_turns_unloadable_fails_the_save_and_not_the_run(recorder, out, caplog):
    extra = {}
    with recorder({"extra": extra}, save_every="1 steps", total_epochs=2) as rec:
        for epoch in rec.epochs():
            for _ in rec.batches([0]):
                extra["late"] = 0 if epoch else object()
                rec.step()
    assert "the save of step 1 failed" in caplog.text
    assert "state['extra']['late']" in caplog.text
    assert Checkpoints(out).latest().name == "step-00000002"


CGROUPS = {
    "0::/job/step": ("job", "memory.max", "memory.current", ""),
    "4:cpu,memory:/job/step": (
        "memory/job",
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        "total_",
    ),
}


@pytest.mark.parametrize("line", CGROUPS)
def test_a_jobs_memory_limit_counts_and_its_file_cache_does_not(line, tmp_path):
    group, limit, used, prefix = CGROUPS[line]
    stat = f"{prefix}inactive_file 200\n{prefix}active_file 100\n"
    for path, text in {
        "proc/self/cgroup": f"5:devices:/other\n{line}\n",
        f"sys/fs/cgroup/{group}/{limit}": "1000\n",
        f"sys/fs/cgroup/{group}/{used}": "900\n",
        f"sys/fs/cgroup/{group}/memory.stat": stat,
        f"sys/fs/cgroup/{group}/step/{limit}": "max\n",
        f"sys/fs/cgroup/{group}/step/memory.stat": stat,
    }.items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(text)
    assert memory.spare_bytes(tmp_path) == 400


@pytest.mark.parametrize("has_tail", [False, True])
def test_steps_between_saves_stay_on_the_fast_path(has_tail, recorder, clock):
    extra = {"steps": 0}
    with recorder({"extra": extra}, total_steps=1000, clock=clock) as rec:
        crossings = []
        rec._dispatcher.extensions += (lambda run, intents: crossings.append(run.position.step),)
        for _ in rec.steps():
            rec.step()
            extra["steps"] += has_tail
    assert len(crossings) < 10


def test_a_write_that_the_run_leaves_behind_is_given_up(recorder, out, slow_disk):
    def train():
        with recorder({"model": counter()}, save_every="1 steps") as rec:
            rec.step()
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train()
    slow_disk.is_open.set()
    eventually(lambda: not list(out.iterdir()))


@pytest.mark.parametrize(("spare_copies", "blocks"), [(5, 1), (2, 3)])
def test_the_copys_memory_is_kept_only_where_it_is_ample(spare_copies, blocks, monkeypatch):
    monkeypatch.setattr(memory, "spare_bytes", lambda: 4096 * spare_copies)
    monkeypatch.setattr(mmap, "mmap", made := Mock(wraps=mmap.mmap))
    staging = Staging()
    for value in range(3):
        assert staging.copy(torch.full([512], value), on_every_rank=False).sum() == 512 * value
        staging.release()
    assert made.call_count == blocks


def test_a_save_that_meets_the_preparing_of_its_memory_is_whole(recorder, out):
    extra = {"large": torch.ones(1 << 24)}
    with recorder({"extra": extra}) as rec:
        rec.step()
        rec.step()
    assert torch.load(Checkpoints(out).latest() / "extra.pt", weights_only=True)["large"].all()
