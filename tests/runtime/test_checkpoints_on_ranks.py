import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support import eventually, free_port
from trainmon.runtime.checkpoints import Checkpoints, folder_of
from trainmon.runtime.distributed.writers import ManyWriters

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("checkpoints on ranks")]

BOTH_PARTS = [".trainmon-checkpoint.json", "rank-0", "rank-1"]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    script = Path(__file__).with_name("checkpoint_ranks.py")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        subprocess.run([*torchrun, f"--master-port={free_port()}", script, folder], check=True)
    return folder


def outcomes(root, name):
    return [json.loads((root / f"rank-{rank}.json").read_text()).get(name) for rank in (0, 1)]


@pytest.mark.parametrize("name", ["together", "after forgetting", "without rename"])
def test_it_is_published_once_and_only_with_the_slow_ranks_part(root, name):
    assert outcomes(root, name) == [BOTH_PARTS, BOTH_PARTS]
    assert [path.name for path in (root / name).iterdir()] == ["step-00000001"]


@pytest.mark.parametrize(
    ("name", "culprit"), [("fails on 0", 0), ("fails on 1", 1), ("fails in the background", 1)]
)
def test_a_failure_on_one_rank_is_raised_on_all(root, name, culprit):
    errors = outcomes(root, name)
    assert errors[culprit] == "OSError: disk on fire"
    assert f"failed on rank {culprit}: OSError('disk on fire')" in errors[1 - culprit]
    assert Checkpoints(root / name).latest() is None


def test_the_marker_has_rank_0s_scalars(root):
    assert folder_of(root / "scored").latest().scalars == {"rank": 0}


def test_a_folder_that_the_ranks_do_not_share_is_named(root):
    assert all("unshared-1 is not the folder" in error for error in outcomes(root, "unshared"))


@pytest.mark.parametrize("name", ["dcp", "dcp async"])
@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_sharded_checkpoint_loads_on_another_number_of_ranks(root, name):
    import torch
    import torch.distributed.checkpoint as dcp

    state = {"weights": torch.zeros(8, dtype=torch.long)}
    dcp.load(state, checkpoint_id=Checkpoints(root / name).latest())
    assert state["weights"].tolist() == list(range(8))


def test_one_rank_may_save_alone_and_is_told_if_it_forgets_to_say_so(root):
    assert outcomes(root, "alone") == [BOTH_PARTS[:2], None]
    assert "pass alone=True" in outcomes(root, "forgot alone")[0]


def test_a_dead_rank_is_an_error_after_the_process_groups_timeout(root):
    assert outcomes(root, "dead rank")[0].startswith("TimeoutError: waited 3 s for every rank")
    assert list((root / "dead rank").iterdir()) == []


def test_no_rank_joins_a_save_from_before_a_restart():
    from torch.distributed import HashStore

    store = HashStore()

    def decide(rank, word):
        return ManyWriters(store, rank, size=8, step=5).broadcast("begin", lambda: word)

    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(decide, range(8), ["old"] * 8)) == {"old"}
        joined = store.get("step/5").decode() + "/joined"
        early = [pool.submit(decide, rank, None) for rank in range(1, 8)]
        eventually(lambda: store.add(joined, 0) == 14)
        assert decide(0, "new") == "new"
        assert {future.result() for future in early} == {"new"}
