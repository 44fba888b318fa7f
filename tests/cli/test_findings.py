"""Findings in `trainmon status`, `list` and `watch`."""

import json
from dataclasses import replace

import pytest

from tests.cli.test_reading import end, kill, publish
from tests.server.findings import DIVERGED, NAN_SINCE_310, STALL
from trainmon.cli.views import colour
from trainmon.core.status import Finding
from trainmon.runs.account import all_runs
from trainmon.runtime.directory import files

FAILING = Finding("save_failing", 4, "Saves have failed.")
LAG = Finding("straggler", 4, "Rank 3 is behind.")


def as_released(folder, **fields):
    """Rewrites its status as a release without findings wrote it."""
    record = files.read_record(folder.path / "status.json")
    del record["status"]["findings"], record["status"]["last_good_checkpoint"]
    record["status"] |= fields
    files.write_record(folder.path / "status.json", record)


def test_a_run_that_diverged_and_met_its_plan_is_not_done(trainmon):
    end(**DIVERGED)
    status = trainmon("status")
    lines = status.out.splitlines()
    assert lines[:2] == ["gpt  diverged at step 310", f"diverged    {NAN_SINCE_310.message}"]
    assert "checkpoint  step 300, /ckpt/300, the last good one" in lines
    [_, row] = trainmon("list").out.splitlines()
    assert row.startswith("gpt   diverged at step 310  900/900")
    assert row.endswith("/ckpt/300")
    shown = json.loads(trainmon("status", "--json").out)
    assert (shown["stop_reason"], shown["findings"]) == ("completed", [vars(NAN_SINCE_310)])
    assert (shown["checkpoint"]["step"], shown["last_checkpoint"]["step"]) == (300, 900)
    assert status.code == trainmon("watch").code == 0


def test_without_a_good_checkpoint_no_spoilt_one_is_offered(trainmon):
    end(**DIVERGED | {"last_good_checkpoint": None})
    assert "checkpoint  none from before the divergence" in trainmon("status").out
    assert "/ckpt" not in trainmon("status").out + trainmon("list").out


def test_a_grave_finding_replaces_the_activity_and_the_others_follow_it():
    publish("well")
    publish("slow", findings=(LAG,))
    publish("full", findings=(FAILING, LAG))
    publish("both", findings=(NAN_SINCE_310, STALL), phase="data")
    kill("shot", findings=(LAG,))
    end("lost", findings=(FAILING,))
    end("halted", "diverged", **DIVERGED)
    end("crashed", "error", **DIVERGED)
    assert {s.status.name: (s.condition, s.health, colour(s)) for s in all_runs()} == {
        "well": ("training", "training", "green"),
        "slow": ("training", "training, straggler", "yellow"),
        "full": ("save failing", "save failing, straggler", "red"),
        "both": ("diverged at step 310", "diverged at step 310, stalled in data", "red"),
        "shot": ("killed", "killed, straggler", "red"),
        "lost": ("done", "done, save failing", "red"),
        "halted": ("diverged at step 310", "diverged at step 310", "red"),
        "crashed": ("failed", "failed, diverged at step 310", "red"),
    }


@pytest.mark.parametrize("command", ["status", "list"])
def test_a_kind_of_a_later_release_shows_as_text(trainmon, command):
    publish(findings=(replace(LAG, kind="input_[bound]\x1b", message="[/]\x07"),))
    shown = trainmon(command).out
    assert "training" in shown
    assert r"input [bound]\x1b" in shown
    assert shown.replace("\n", "").isprintable()


def test_a_release_without_findings_gets_those_of_its_figures():
    as_released(publish("well"))
    as_released(publish("stuck", stalled=True))
    as_released(publish("late", save_interval_seconds=10.0, unsaved_seconds=100.0))
    as_released(publish("damaged", save_interval_seconds=10.0), unsaved_seconds="Infinity")
    assert {seen.status.name: seen.health for seen in all_runs()} == {
        "well": "training",
        "stuck": "stalled in compute",
        "late": "save failing",
        "damaged": "training",
    }
