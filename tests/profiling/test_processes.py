"""Profiles in fresh processes: alone, compiled, with a loader's workers, and on two ranks."""

import os
import socket
import subprocess
import sys
from contextlib import ExitStack

import pytest
import torch

from tests.profiling.support import ask, events, names, steps, work
from tests.ranks.launch import results
from tests.support import ROOT

pytestmark = pytest.mark.slow

ON_RANKS = [
    "each_rank",
    "collective_across_the_end",
    "own_profiler_on_rank_1",
    "own_profiler_starts_on_rank_1",
    "stopped_meanwhile",
    "signal_on_rank_0_while_rank_1_exports",
]


def launch(folder, scripts, *variables):
    """One process for each set of variables. None of them may write to stdout."""
    command = [sys.executable, "-m", "tests.profiling.scripts", folder, *scripts]
    shared = {k: v for k, v in os.environ.items() if not k.startswith(("TRAINMON_", "SLURM_"))}
    shared |= {"TRAINMON_DIR": str(folder / "runs"), "TRAINMON_PORT": "0"}
    shared |= {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    with ExitStack() as stack:
        out, log = (stack.enter_context((folder / name).open("w")) for name in ("out", "log-0"))
        processes = []
        for own in variables:
            process = subprocess.Popen(command, cwd=ROOT, env=shared | own, stdout=out, stderr=log)
            stack.callback(process.wait)
            stack.callback(process.kill)
            processes.append(process)
        codes = [process.wait() for process in processes]
    assert codes == [0] * len(variables), (folder / "log-0").read_text()
    assert (folder / "out").read_text() == ""
    return lambda script: results(folder, script, len(variables))


LIGHT = "compiled_calls", "profiler"


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    return launch(tmp_path_factory.mktemp("alone"), ["training", "compiled"], {})


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    variables = [{"WORLD_SIZE": "2", "RANK": rank} for rank in "01"]
    return launch(tmp_path_factory.mktemp("ranks"), ON_RANKS, *variables)


def test_nothing_is_loaded_until_asked_and_no_result_changes(alone):
    [result] = alone("training")
    assert sorted(result["loaded"]) == [f"trainmon.profiling.{name}" for name in LIGHT]
    assert result["profiled"] == result["plain"]


def test_a_compiled_step_is_not_compiled_again(alone):
    [result] = alone("compiled")
    assert (result["request"]["state"], result["before"][0] > 0) == ("done", True)
    assert result["after"] == result["before"]


def test_a_range_may_open_in_one_profile_and_close_in_the_next(tmp_path):
    unmapped_when_freed = {"MALLOC_MMAP_THRESHOLD_": "4096"}
    read = launch(tmp_path, ["ranges_across_profiles"], unmapped_when_freed)
    assert read("ranges_across_profiles") == [["done"] * 6]


def test_a_compiled_call_that_began_in_one_profile_does_not_end_in_the_next(tmp_path):
    unmapped_when_freed = {"MALLOC_MMAP_THRESHOLD_": "4096"}
    read = launch(tmp_path, ["compiled_call_across_profiles"], unmapped_when_freed)
    [errors] = read("compiled_call_across_profiles")
    assert errors[::2] == [None] * 3
    assert all("ask again once it has returned" in error for error in errors[1::2])


def test_no_range_of_gloos_is_left_to_end_in_freed_memory(ranks):
    [request] = ranks("collective_across_the_end")[0]["requests"]
    seen = {event["name"] for event in events(request["path"])}
    assert seen & {"c10d::allreduce_", "gloo:all_reduce"} == {"c10d::allreduce_"}


class Witness(torch.utils.data.Dataset):
    def __getitem__(self, index):
        work()
        if not torch.autograd._profiler_enabled():
            return -1
        return [e.name() for e in torch.autograd._disable_profiler().events()].count("aten::mm")


def test_a_worker_that_is_forked_meanwhile_records_nothing(recorder):
    loader = torch.utils.data.DataLoader(
        Witness(), None, sampler=[0], num_workers=1, multiprocessing_context="fork"
    )
    with recorder() as rec:
        request = ask(rec, steps=1)
        rec.step()
        [recorded] = loader
        steps(rec, 1)
    assert (recorded, request().state) == (0, "done")


def test_each_rank_can_be_profiled_and_rank_0_hears_of_it(ranks):
    first, second = ranks("each_rank")
    of_1, of_2, of_0 = first["requests"]
    assert of_2["error"] == "there is no rank 2: the run has ranks 0 to 1"
    for request, rank, count, own in ((of_1, 1, 3, "aten::tanh"), (of_0, 0, 4, "aten::mm")):
        profile = request["profile"]
        assert (profile["rank"], profile["steps"], profile["note"]) == (rank, count, None)
        assert profile["host"] == socket.gethostname()
        assert {"aten::tanh", "aten::mm"} & set(profile["operators"]) == {own}
        assert names(request["path"], "operator").count(own) == count
    expected = [of_1["step"] + n for n in (1, 2, 3)] + [of_0["step"] + n for n in (1, 2, 3, 4)]
    assert first["profiled"] == second["profiled"] == expected


def test_a_rank_with_its_own_profiler_refuses(ranks):
    of_1, of_0 = ranks("own_profiler_on_rank_1")[0]["requests"]
    assert ("own profiler is running" in of_1["error"], of_0["state"]) == (True, "done")


def test_all_ranks_end_early_when_the_profiled_one_has_to(ranks):
    first, second = ranks("own_profiler_starts_on_rank_1")
    assert "made way" in first["requests"][0]["error"]
    assert first["profiled"] == second["profiled"]
    assert len(first["profiled"]) < 100


def test_a_stop_gives_the_steps_so_far(ranks):
    first, second = ranks("stopped_meanwhile")
    profile = first["requests"][0]["profile"]
    assert profile["note"] == f"Training ended after {len(second['profiled'])} of 100 steps."
    assert first["saves"] == second["saves"] == [second["profiled"][-1]]


def test_a_signal_to_another_rank_ends_an_export(ranks):
    first, second = ranks("signal_on_rank_0_while_rank_1_exports")
    assert first["requests"][0]["error"] == "given up, as the run is saving and stopping"
    assert first["saves"] == second["saves"] != []
    # The script asks for a stop once its request has failed, which may be in time for that step.
    assert second["status"]["stop_reason"] in ("signal", "requested")
