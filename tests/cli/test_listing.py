"""`trainmon checkpoints`."""

import json
import math
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.runs import a_status
from trainmon.runtime.checkpoints import Checkpoints
from trainmon.runtime.checkpoints.advice import Advice, advising
from trainmon.runtime.directory.rundir import RunFolder

MARKER = ".trainmon-checkpoint.json"


def write(path):
    (path / "shards").mkdir()
    (path / "shards/0").write_bytes(bytes(2_000_000))


@pytest.fixture(autouse=True)
def in_a_fresh_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def out(in_a_fresh_folder, monkeypatch):
    checkpoints = Checkpoints("out", keep=2, best="max val/top 1")
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: time.mktime((2030, 5, 6, 7, 8, 9, 0, 0, -1)))
        checkpoints.save(10, write, scalars={"loss": 2.5, "val/top 1": 0.75})
        checkpoints.save(20, write)
        checkpoints.save(30, write, scalars={"loss": math.nan} | dict.fromkeys("abcde", 1))
    return checkpoints.folder


def test_it_lists_step_time_size_and_scores(trainmon, out):
    assert trainmon("checkpoints", "out").out.splitlines() == [
        "STEP  SAVED               SIZE          SCORES",
        "  10  2030-05-06 07:08  2.0 MB  best    val/top 1 0.75, loss 2.5",
        "  20  2030-05-06 07:08  2.0 MB",
        "  30  2030-05-06 07:08  2.0 MB  latest  loss nan, a 1, b 1, c 1, 2 more",
        "",
        f"latest: {out}/step-00000030",
        f"best by max val/top 1: {out}/step-00000010",
    ]


def test_the_json_is_strict_and_has_every_score(trainmon, out):
    rows = json.loads(trainmon("checkpoints", "out", "--json").out, parse_constant=pytest.fail)
    marks = [(row["step"], row["is_latest"], row["is_best"]) for row in rows]
    assert marks == [(10, False, True), (20, False, False), (30, True, False)]
    assert rows[2]["scalars"] == {"loss": "NaN"} | dict.fromkeys("abcde", 1)
    assert rows[0]["size_bytes"] == 2_000_000 + Path(rows[0]["path"], MARKER).stat().st_size


def test_it_shows_what_the_guard_has_kept_and_set_aside(trainmon):
    checkpoints = Checkpoints("diverged", keep=1)
    for step, advice in enumerate([Advice(), Advice(15), Advice(15, is_resumable=False)], 1):
        with advising(lambda folder, advice=advice: advice):
            checkpoints.save(10 * step, write)
    rows = trainmon("checkpoints", "diverged").out.splitlines()[1:4]
    assert [row.partition("MB")[2].strip() for row in rows] == ["last good", "latest", "set aside"]


def test_a_scalars_name_stays_text(trainmon):
    name = "[red]\x1b[2J\nx"
    Checkpoints("out", best=f"min {name}").save(1, write, scalars={name: 1})
    assert trainmon("checkpoints", "out").out.count(r"[red]\x1b[2J\nx") == 2


def test_an_empty_folder_is_no_error(trainmon, tmp_path):
    result = trainmon("checkpoints", ".")
    assert (result.code, result.out) == (0, f"no checkpoints in {tmp_path}\n")
    assert trainmon("checkpoints", ".", "--json").out == "[]\n"


@pytest.mark.parametrize("typed", [".", "out/step-00000010"])
def test_a_folder_one_level_off_points_to_the_right_one(trainmon, out, typed):
    assert f"Try `trainmon checkpoints {out}`" in trainmon("checkpoints", typed).out


def test_a_frameworks_checkpoints_are_explained(trainmon):
    Path("checkpoint-500").mkdir()
    assert "that trainmon saved" in trainmon("checkpoints", ".").out


def test_what_can_not_be_listed_is_named(refusal, out):
    assert refusal("checkpoints", "uot") == f"there is no folder {out.with_name('uot')}"
    assert refusal("checkpoints", "out/step-00000010/shards/0").endswith("is not a folder")
    assert "not a URL" in refusal("checkpoints", "s3://bucket/run")
    (out / "step-00000010" / MARKER).write_text('{"format": 2}')
    assert "newer trainmon" in refusal("checkpoints", "out")


def test_listing_where_saving_was_meant_gets_a_hint(trainmon, refusal):
    RunFolder.claim("my gpt").publish(a_status(name="my gpt"), url=None)
    assert refusal("checkpoints", "my gpt").endswith("use `trainmon checkpoint 'my gpt'`")
    result = trainmon("checkpoints")
    assert (result.code, "use `trainmon checkpoint`" in result.err) == (2, True)


def test_saving_where_listing_was_meant_gets_a_hint(refusal, out):
    assert refusal("checkpoint", "out").endswith("use `trainmon checkpoints out`")
    assert "`" not in refusal("checkpoint", "gpt") + refusal("stop", "out")


@pytest.mark.slow
def test_it_imports_no_torch(out):
    command = [sys.executable, "-X", "importtime", "-m", "trainmon", "checkpoints", out]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = set(re.findall(r"\| +(\w+)$", done.stderr, re.MULTILINE))
    assert imported & {"rich", "torch", "fastapi", "numpy"} == {"rich"}
