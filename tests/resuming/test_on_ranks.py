import json
import os
import pickle
import shutil
import signal
import subprocess
import sys

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed import fsdp

from tests.resuming import on_ranks
from tests.support import ROOT
from trainmon import Checkpoints

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("resuming on ranks")]

# The lowest supported torch has no FSDP2 for CPUs.
SHARDED = ["fsdp"] if hasattr(fsdp, "fully_shard") else []


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("TRAINMON_", "SLURM_"))}
    environment |= {
        "TRAINMON_DIR": str(tmp_path_factory.mktemp("runs")),
        "GLOO_SOCKET_IFNAME": "lo",
    }
    parent = subprocess.Popen(
        [sys.executable, "-m", on_ranks.__name__],
        cwd=ROOT,
        env=environment,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )

    def job(size, kind, folder=None, **options):
        arguments = {"size": size, "kind": kind, "folder": folder and str(folder), **options}
        print(json.dumps(arguments), file=parent.stdin, flush=True)
        return json.loads(parent.stdout.readline())

    with parent:
        yield job
        os.killpg(parent.pid, signal.SIGKILL)


def outcome(ranks):
    assert [rank.get("error") for rank in ranks] == [None] * len(ranks)
    return [(rank["weights"], rank["own"], rank["next"]) for rank in ranks]


def said(ranks, words):
    return [line for line in ranks[0]["log"] if words in line]


# On two ranks, the order of a sum makes no difference.
JOBS = [(2, "zero"), (3, "ddp"), (3, "inner"), (4, "ddp")]
if SHARDED:
    JOBS += [(3, "fsdp"), (2, "wrapped"), (4, "stages")]


@pytest.mark.parametrize(("size", "kind"), JOBS)
def test_a_job_resumes_bit_for_bit_with_what_each_rank_has_of_its_own(run, size, kind, tmp_path):
    for stop_at in (1, 6):
        assert outcome(run(size, kind, tmp_path, stop_at=stop_at))[0][1]["batches"] < 12
    resumed = run(size, kind, tmp_path)
    assert outcome(resumed) == outcome(run(size, kind))
    assert len(said(resumed, "resumed at")) == 1
    assert not said(resumed, "bit for bit")


def test_ddp_whose_buckets_cannot_be_restored_says_so(run, tmp_path):
    run(3, "static", tmp_path, stop_at=3)
    assert said(run(3, "static", tmp_path), "DDP rounds the sum")


def test_a_folder_that_the_ranks_do_not_share_is_found_before_the_first_step(run, tmp_path):
    assert all(
        "must share it" in rank["error"] for rank in run(2, "ddp", tmp_path, is_unshared=True)
    )


@pytest.mark.parametrize("kind", ["ddp", *SHARDED])
def test_the_save_in_flight_outlasts_an_exception(run, kind, tmp_path):
    ranks = run(2, kind, tmp_path, save_every="4 steps", raise_at=5)
    assert [rank["error"] for rank in ranks] == ["ZeroDivisionError: "] * 2
    assert Checkpoints(tmp_path).latest().name == "step-00000004"


@pytest.mark.parametrize("kind", ["ddp", *SHARDED])
def test_gradients_that_cross_an_epochs_end_are_saved(run, kind, tmp_path):
    run(2, kind, tmp_path, every=2, save_every="3 epochs")
    shutil.rmtree(tmp_path / "step-00000006")
    assert Checkpoints(tmp_path).latest().name == "step-00000004"  # after nine batches
    assert outcome(run(2, kind, tmp_path, every=2)) == outcome(run(2, kind, every=2))


RESIZES = [((2, "ddp"), (3, "ddp")), ((2, "ddp"), (1, "plain"))]
if SHARDED:
    RESIZES += [
        ((2, "fsdp"), (3, "fsdp")),
        ((3, "fsdp"), (1, "plain")),
        ((1, "plain"), (2, "fsdp")),
    ]


@pytest.mark.parametrize("stateful", [False, True], ids=["loader", "stateful loader"])
@pytest.mark.parametrize(("before", "after"), RESIZES)
def test_another_number_of_ranks_carries_on_and_says_so(run, before, after, stateful, tmp_path):
    options = {"is_random": False, "stateful": stateful}
    first = run(*before, tmp_path, stop_at=4, **options)
    second = run(*after, tmp_path, **options)
    [reference] = run(1, "plain", **options)
    for weights, _, _ in outcome(second):
        assert weights == pytest.approx(reference["weights"], abs=1e-4)
    assert sorted(x for rank in first + second for x in rank["seen"]) == sorted(reference["seen"])
    [line] = said(second, "not bit for bit")
    assert f"from {before[0]} to {after[0]}" in line
    assert len({rank["next"] for rank in second}) == after[0]  # as the script seeds them apart


def test_a_replicated_model_is_written_once_and_without_its_prefix(run, tmp_path):
    run(2, "ddp", tmp_path, is_random=False)
    latest = Checkpoints(tmp_path).latest()
    assert list(torch.load(latest / "model.pt", weights_only=True)) == [
        "0.weight",
        "0.bias",
        "1.weight",
    ]
    pieces = torch.load(latest / "trainmon/rank-1.pt", weights_only=True)["pieces"]
    assert pieces.keys() & {"model", "optimizer", "own"} == {"own"}


@pytest.mark.filterwarnings("ignore:torch.distributed is ")
@pytest.mark.parametrize("kind", SHARDED)
def test_torchs_own_tools_read_a_sharded_model(run, kind, tmp_path):
    [(weights, _, _), _] = outcome(run(2, kind, tmp_path))
    saved = {"model": on_ranks.build("plain", 1, is_random=True)[0].state_dict()}
    dcp.load(saved, checkpoint_id=Checkpoints(tmp_path).latest())
    assert torch.cat([t.flatten().float() for t in saved["model"].values()]).tolist() == weights


class Touches:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return open, (self.path, "w")


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


DAMAGES = [("ddp", "trainmon/rank-1.pt", os.remove), ("ddp", "trainmon/rank-1.pt", flip_a_bit)]
if SHARDED:
    DAMAGES += [
        ("fsdp", "__1_0.distcp", flip_a_bit),
        ("fsdp", ".metadata", lambda p: p.write_bytes(pickle.dumps(Touches(p.parents[1] / "ran")))),
    ]


@pytest.mark.parametrize(("kind", "file", "damage"), DAMAGES)
def test_damage_that_one_rank_finds_sends_all_back(run, kind, file, damage, tmp_path):
    for stop_at in (2, 6):
        run(2, kind, tmp_path, stop_at=stop_at)
    damage(Checkpoints(tmp_path).latest() / file)
    resumed = run(2, kind, tmp_path)
    assert outcome(resumed) == outcome(run(2, kind))
    [line] = said(resumed, "is damaged")
    assert file.rpartition("/")[2] in line
    assert not (tmp_path / "ran").exists()


def test_what_one_rank_cannot_save_is_refused_on_all(run, tmp_path):
    first, second = run(2, "ddp", tmp_path, unfit_rank=1)
    assert second["error"].startswith("TypeError: state['own']['bad']")
    assert first["error"].startswith("RuntimeError: rank 1: TypeError: state['own']['bad']")


def test_rank_0s_score_decides_the_best(run, tmp_path):
    outcome(run(2, "ddp", tmp_path, best="min score"))
    assert Checkpoints(tmp_path).best().name == "step-00000006"


def test_ctrl_c_on_one_rank_saves_on_all(run, tmp_path):
    first, second = run(2, "ddp", tmp_path, stop_at=2, signal=signal.SIGINT)
    assert (first.get("error"), second["error"]) == (None, "KeyboardInterrupt: ")
    assert outcome(run(2, "ddp", tmp_path)) == outcome(run(2, "ddp"))
