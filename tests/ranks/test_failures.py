"""When a rank dies or hangs, trainmon adds no hang of its own."""

import json
import signal

import httpx
import pytest

from tests.ranks.launch import logs, ranks
from tests.support import eventually

pytestmark = pytest.mark.slow


def metrics(folder):
    [address] = eventually(lambda: list(folder.rglob("address.json")), seconds=120)
    return httpx.get(json.loads(address.read_text())["url"] + "/metrics", timeout=30).text


def test_a_blocked_fetch_is_flagged_and_each_rank_writes_its_stacks(tmp_path):
    with ranks(tmp_path, "blocked_fetch:folder") as processes:
        eventually(lambda: 'trainmon_stalled{run="job"} 1.0' in metrics(tmp_path))
        eventually(lambda: len(list(tmp_path.rglob("stacks-rank-?.txt"))) == 2)
        assert "in stream" in next(tmp_path.rglob("stacks-rank-1.txt")).read_text()
        (tmp_path / "release").touch()
        assert [process.wait(60) for process in processes] == [0, 0]
    assert "rank 1 stalled in phase 'data'" in logs(tmp_path)


def test_the_survivor_of_a_killed_rank_still_answers_and_can_be_ended(tmp_path):
    with ranks(tmp_path, "rank_dies") as (survivor, killed):
        assert killed.wait(120) == -signal.SIGKILL
        eventually(lambda: "lost touch" in logs(tmp_path))
        assert "trainmon_global_step" in metrics(tmp_path)
        survivor.terminate()
        assert survivor.wait(60) == 1


@pytest.mark.parametrize(
    ("scenario", "cause"),
    [("stranded_in_a_save", "disk full"), ("error_on_one_rank", "ZeroDivisionError")],
)
def test_an_error_on_one_rank_ends_the_job(tmp_path, scenario, cause):
    with ranks(tmp_path, scenario) as processes:
        assert [process.wait(120) for process in processes] == [1, 1], logs(tmp_path)
    assert cause in (tmp_path / "log-1").read_text()
