"""Both callbacks on two DDP ranks. The scenarios are in ranks.py."""

import json
import os
import signal
import subprocess
import sys
from contextlib import suppress

import pytest

from tests.integrations.support import since
from tests.support import ROOT, eventually, free_port

pytestmark = [
    pytest.mark.slow,
    pytest.mark.xdist_group("framework ranks"),
    pytest.mark.skipif(sys.platform != "linux", reason="only Linux shields loader workers"),
]


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    variables = {
        **{k: v for k, v in os.environ.items() if not k.startswith(("TRAINMON_", "SLURM_"))},
        "TRAINMON_DIR": str(folder / "runs"),
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
        "WORLD_SIZE": "2",
        "LOCAL_WORLD_SIZE": "2",
        "GROUP_RANK": "0",
        "TORCHELASTIC_RUN_ID": "test",
    }
    with (folder / "output").open("w") as output:
        processes = [
            subprocess.Popen(
                [sys.executable, "-m", "tests.integrations.ranks", folder],
                cwd=ROOT,
                env={**variables, "RANK": rank, "LOCAL_RANK": rank},
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
            for rank in "01"
        ]
    try:
        eventually(
            lambda: any(p.poll() for p in processes) or all(p.poll() == 0 for p in processes), 280
        )
    finally:
        codes = [process.poll() for process in processes]
        for process in processes:
            if process.returncode != 0:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
        print((folder / "output").read_text())
    assert codes == [0, 0]
    return [json.loads((folder / f"rank-{rank}.json").read_text()) for rank in "01"]


def agreed(ranks, framework, scenario):
    """Rank 0's result, once both ranks are seen to have done the same."""
    first, second = (dict(rank[framework][scenario]) for rank in ranks)
    own = first.pop("own")
    del second["own"]
    assert first == second
    return first | own


@pytest.fixture(params=["transformers", "lightning"])
def framework(request):
    return request.param


def test_ranks_with_skewed_clocks_act_at_the_same_steps(ranks, framework):
    result = agreed(ranks, framework, "skewed_timers")
    assert len(result["saves"]) >= 2
    assert result["evaluations"]
    assert (result["saves"][-1], result["stop_reason"]) == (24, "completed")


def test_a_signal_to_one_rank_and_its_workers_saves_and_stops_both(ranks, framework):
    result = agreed(ranks, framework, "signal_to_one_rank_with_workers")
    assert (result["stop_reason"], result["checkpoints"]) == ("signal", [result["step"]])
    assert [rank["workers_left"] for rank in ranks] == [0, 0]


def test_both_resume_and_a_request_on_rank_0_stops_both(ranks, framework):
    before = agreed(ranks, framework, "signal_to_one_rank_with_workers")
    result = agreed(ranks, framework, "resume")
    assert (result["run_id"], result["restarts"]) == (before["run_id"], 1)
    assert result["stop_reason"] == "requested"
    assert result["checkpoints"] == [before["step"], result["step"]]


def test_both_resume_from_the_same_checkpoint_and_rotate_it(ranks, framework):
    result = agreed(ranks, framework, "resume_where_one_rank_sees_nothing")
    assert (result["first_step"], result["checkpoints"]) == (3, [4])


def test_both_resume_the_new_run_in_a_reused_folder(ranks, framework):
    result = agreed(ranks, framework, "new_run_that_overwrites")
    assert (result["first_step"], result["restarts"]) == (3, 1)


def test_a_signal_to_one_rank_cuts_the_evaluation_on_both(ranks, framework):
    result = agreed(ranks, framework, "signal_in_an_evaluation")
    assert result["evaluation_batches"] < 10_000
    assert {"score", "eval_loss"}.isdisjoint(result["scalars"])
    assert (result["stop_reason"], result["checkpoints"]) == ("signal", [3])


def test_both_run_that_evaluation_once_they_resume(ranks, framework):
    result = agreed(ranks, framework, "resume_with_that_evaluation")
    assert (result["evaluations"], result["stop_reason"]) == ([3, 6], "completed")


def test_counts_cover_both_ranks_once(ranks, framework):
    result = agreed(ranks, framework, "counts")
    assert result["samples"] == 40
    assert result["tokens"] == (320 if framework == "transformers" else None)


def test_a_stream_that_runs_out_ends_both_with_a_save(ranks, framework):
    result = agreed(ranks, framework, "stream_that_runs_out")
    assert (result["stop_reason"], result["checkpoints"]) == ("data_exhausted", [4])
    if framework == "lightning":
        assert "the data ended first on rank 1, after 7 batches" in result["warnings"][0]


def test_a_save_that_fails_on_one_rank_fails_on_both_and_training_goes_on(ranks, framework):
    for rank in ranks:
        result = rank[framework]["save_that_fails_on_rank_0"]
        assert (result["own"]["failures"], result["checkpoints"]) == (1, [4])


@since("2.6")
def test_lightnings_validation_timer_does_not_deadlock_skewed_ranks(ranks):
    result = agreed(ranks, "lightning", "own_validation_timer")
    assert result["evaluations"]
    assert result["step"] == 24


def test_lightning_ends_each_pass_where_the_shortest_stream_does(ranks):
    result = agreed(ranks, "lightning", "uneven_streams_that_overstate_their_length")
    assert (result["stop_reason"], result["checkpoints"]) == ("completed", [10])
    assert "the data ended first on rank 1, after 5 batches" in result["warnings"][0]


def test_a_nan_on_one_rank_holds_the_saves_of_both(ranks, framework):
    result = agreed(ranks, framework, "nan_on_rank_1")
    assert (result["saves"], result["good"]) == ([2, 4], [4, True, True])


def test_both_make_up_for_the_save_that_an_overflow_on_one_has_held(ranks, framework):
    assert agreed(ranks, framework, "lone_overflow_on_rank_1")["saves"] == [5, 7]


def test_both_stop_at_a_blow_up_from_before_a_resume_and_find_the_good_checkpoint(ranks, framework):
    result = agreed(ranks, framework, "blow_up_across_a_resume")
    assert result["first_step"] > 140
    assert (result["stop_reason"], result["good"]) == ("diverged", [130, True, True])
