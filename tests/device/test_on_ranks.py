import json
import os
import subprocess
import sys
from contextlib import ExitStack

import pytest

from tests.support import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("device-ranks")]


@pytest.fixture(scope="module")
def played(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("TRAINMON_", "SLURM_"))}
    environment |= {"TRAINMON_DIR": str(folder), "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-m", "tests.device.on_ranks", folder / "store"]
    with ExitStack() as stack:
        ranks = []
        for rank in "01":
            options = {"env": environment, "cwd": ROOT, "stdout": subprocess.PIPE}
            ranks.append(stack.enter_context(subprocess.Popen([*command, rank], **options)))
            stack.callback(ranks[-1].kill)
        printed = [rank.communicate()[0] for rank in ranks]
    assert [rank.returncode for rank in ranks] == [0, 0]
    return json.loads(printed[0])


def messages(status):
    return [each["message"] for each in status["findings"] if each["kind"] == "straggler"]


def test_a_slow_gpu_is_a_straggler_though_the_hosts_look_alike(played):
    slowest = played["slow GPU"]["ranks"]["slowest"]
    assert slowest["rank"] == 1
    assert slowest["lag_seconds"] == slowest["device_lag_seconds"] == pytest.approx(1, abs=0.35)
    [message] = messages(played["slow GPU"])
    assert message.endswith("look at its GPU, which is slower than the others.")


def test_a_rank_that_waits_for_data_is_a_straggler_only_if_its_gpu_starves(played):
    hidden, starving = played["hidden wait"], played["starving wait"]
    for status in (hidden, starving):
        assert status["ranks"]["data_wait_max_seconds"] == pytest.approx(0.7, abs=0.05)
    assert hidden["ranks"]["slowest"]["lag_seconds"] < 0.05
    assert starving["ranks"]["slowest"]["device_starved_seconds"] == pytest.approx(0.7, abs=0.05)
    assert messages(hidden) == []
    assert messages(starving)[0].endswith("look at its loader and its disk.")


@pytest.mark.parametrize("scenario", ["slow launches", "closure"])
def test_a_span_that_holds_more_than_the_optimizers_kernels_is_not_compared(played, scenario):
    assert played[scenario]["ranks"]["slowest"]["device_lag_seconds"] is None


def test_the_hooks_are_removed(played):
    assert played["hooks left"] == 0


def test_a_compiled_optimizer_is_compiled_once_and_gives_the_same_weights(played):
    counts = played["compiled"]["counts"]
    assert counts == [counts[0]] * 11 != [0] * 11
    assert played["compiled"]["same_weights"]
