"""Runs that have a history: listing them, reaching earlier ones of a name, and removing them."""

import json
import shutil
import sys
from pathlib import Path

import pytest

from tests.runs import a_status, age, change_owner
from trainmon import Recorder
from trainmon.runtime.directory.layout import RunDirectory
from trainmon.runtime.directory.rundir import RunFolder
from trainmon.runtime.history.attempts import all_histories


def train(name="gpt", steps=3, state=None, **settings):
    """Returns the recorder's state at the end."""
    rec = Recorder(name, serve=False, **settings)
    if state:
        rec.load_state_dict(state)
    with rec:
        for _ in range(steps):
            rec.step(loss=1.0)
    return rec.state_dict()


def shown(trainmon, *arguments):
    return json.loads(trainmon(*arguments, "--json").out, parse_constant=pytest.fail)


def rows(trainmon):
    return [(run["name"], run["step"]) for run in shown(trainmon, "list", "--all")]


def test_list_has_one_row_a_name_and_tells_of_earlier_runs(trainmon):
    first, second, other = train(steps=1), train(steps=2), train("bert")
    assert [(run["name"], run["step"]) for run in shown(trainmon, "list")] == [
        ("bert", 3),
        ("gpt", 2),
    ]
    lines = trainmon("list").out.splitlines()
    assert lines[3:] == ["", "1 earlier run of these names: see `trainmon list --all`"]
    assert [line.split()[:4] for line in trainmon("list", "--all").out.splitlines()] == [
        ["ID", "NAME", "STATE", "STEP"],
        [other["run_id"][:8], "bert", "done", "3"],
        [second["run_id"][:8], "gpt", "done", "2"],
        [first["run_id"][:8], "gpt", "done", "1"],
    ]


@pytest.mark.parametrize("history", [True, False])
def test_a_run_is_reached_by_its_key_its_id_and_the_start_of_that(trainmon, history):
    run_id = train("first", steps=1, history=history)["run_id"]
    key = shown(trainmon, "status")["key"]
    train("first" if history else "second", steps=2)
    for typed in (key, run_id, run_id[:6], f" {run_id[:8].upper()} "):
        assert shown(trainmon, "status", typed)["step"] == 1
    assert trainmon("status", run_id[:5]).code == 1


def test_an_earlier_run_takes_no_command_meant_for_it_to_its_successor(refusal):
    run_id = train(steps=1)["run_id"]
    with Recorder("gpt", serve=False) as rec:
        assert refusal("stop", run_id) == "gpt has ended: it completed at step 1"
        assert not rec.step().stop


def test_runs_that_share_an_id_are_told_apart(trainmon):
    base = train("base", steps=1)
    train("branch", steps=1, state=base)
    ids = [line.split()[0] for line in trainmon("list", "--all").out.splitlines()[1:]]
    assert ids == [f"{base['run_id'][:8]}.2", f"{base['run_id'][:8]}.1"]
    assert [shown(trainmon, "status", id_)["name"] for id_ in ids] == ["branch", "base"]


def test_pruning_takes_a_runs_folder_and_leaves_its_row(trainmon, run_dir):
    train("My Run")
    before = shown(trainmon, "list")
    for folder in [*run_dir.glob("runs/*"), *run_dir.glob("history/*/*")]:
        age(folder, 31 * 86400)
    assert shown(trainmon, "list") == before
    assert list(run_dir.glob("runs/*")) == []
    for typed in ([], ["My Run"], [" my run"]):
        assert [shown(trainmon, "status", *typed)] == before


def test_the_exact_name_wins_also_if_only_its_history_is_left(trainmon, refusal, run_dir):
    train("gpt")
    train("GPT", history=False)
    shutil.rmtree(run_dir / "runs/gpt")
    assert shown(trainmon, "status", "gpt")["name"] == "gpt"
    assert "could be any of 'GPT', 'gpt'" in refusal("status", "Gpt")


def test_a_folder_whose_status_is_lost_does_not_hide_the_history(trainmon, run_dir):
    train()
    (run_dir / "runs/gpt/status.json").write_text("")
    for typed in ([], ["gpt"], ["GPT"]):
        assert shown(trainmon, "status", *typed)["step"] == 3


def test_the_run_seen_last_may_be_one_without_a_folder(trainmon, run_dir):
    train("bert")
    for folder in [*run_dir.glob("runs/*"), *run_dir.glob("history/*/*")]:
        age(folder, 100)
    train(steps=1)
    trainmon("rm", train(steps=2)["run_id"])
    assert trainmon("status").out.startswith("gpt  done\nprogress    step 1\n")


def test_status_tells_how_the_run_was_started_and_what_happened(trainmon):
    run_id = train(steps=9, save=lambda step: f"/ckpt/{step}", save_every="1 step")["run_id"]
    run = shown(trainmon, "status")
    assert (run["command"][1:], run["working_directory"]) == (sys.orig_argv[1:], str(Path.cwd()))
    card = trainmon("status").out
    assert f"\ndirectory   {Path.cwd()}\n" in card
    assert (f"\ncommit      {run['git_commit']}\n" in card) == bool(run["git_commit"])
    assert f" earlier: see `trainmon export {run_id}.1 --events`\n" in card
    assert "  Saved step 9 to /ckpt/9 in " in card
    assert card.endswith("  step 9: Completed\n")


def test_the_checkpoint_keeps_its_path_after_a_resume(trainmon):
    states = []

    def save(step):
        states.append(rec.state_dict())
        return f"/ckpt/{step}"

    with Recorder("gpt", serve=False, save=save, save_every="2 steps") as rec:
        rec.step(), rec.step()
    train(steps=1, state=states[0])
    run = shown(trainmon, "status")
    assert (run["last_checkpoint"]["path"], run["checkpoint"]["path"]) == (None, "/ckpt/2")
    assert trainmon("list").out.endswith("  /ckpt/2\n")
    assert "checkpoint  step 2, /ckpt/2, 1 unsaved step" in trainmon("status").out


def test_rm_removes_all_of_one_run_and_no_checkpoint(trainmon, run_dir):
    beside = run_dir / "runs/gpt/step-3"  # as with TRAINMON_DIR=. and checkpoints in runs/gpt
    run_id, other = train(save=lambda step: beside.touch())["run_id"], train("bert")["run_id"]
    result = trainmon("rm", "GPT", run_id)
    assert result.out == f"removed gpt ({run_id}.1): history, folder, journal\n"
    left = {str(path.relative_to(run_dir)) for path in run_dir.glob("*/*")}
    assert left == {"runs/bert", "runs/gpt", f"history/{other}", f"journals/{other}.json"}
    assert list(beside.parent.iterdir()) == [beside]
    assert rows(trainmon) == [("bert", 3)]


def test_rm_of_an_earlier_run_spares_the_live_one_of_its_name(trainmon):
    run_id = train(steps=1)["run_id"]
    with Recorder("gpt", serve=False):
        assert shown(trainmon, "rm", run_id[:8]) == [
            {"name": "gpt", "key": f"{run_id}.1", "removed": ["history", "journal"]}
        ]
        assert [run["state"] for run in shown(trainmon, "list", "--all")] == ["live"]


def test_rm_checks_every_name_before_it_deletes_any(trainmon, refusal):
    ids = [train(steps=steps)["run_id"][:8] for steps in (1, 2)]
    train("bert")
    RunFolder.claim("live").publish(a_status(name="live"))
    before = rows(trainmon)
    assert refusal("rm", "bert", "live").startswith("live is live. Stop it first")
    assert refusal("rm", "bert", "gpt").endswith(f"The latest first: {ids[1]}, {ids[0]}")
    assert refusal("rm", "bert", "localhost:1").endswith("give a name or an id")
    for unknown in ("", " ", "brt", "*", "..", "../history"):
        assert refusal("rm", "bert", unknown).startswith("there is no run named")
    assert trainmon("rm").code == 2
    assert rows(trainmon) == before


def test_rm_keeps_what_a_run_of_another_name_is_built_on(trainmon, refusal, run_dir):
    base = train("base", steps=2)
    train("branch", steps=1, state=base)
    assert "could be any of 2 runs" in refusal("rm", base["run_id"])
    assert trainmon("rm", "base").out.endswith(": history, folder\n")
    assert rows(trainmon) == [("branch", 3)]
    assert len(trainmon("export", "branch").out.splitlines()) == 1 + 3
    assert trainmon("rm", "branch").out.endswith(": history, folder, journal\n")
    assert list(run_dir.glob("*/*")) == []


def test_rm_takes_runs_that_share_an_id_in_one_go(trainmon, run_dir):
    train("branch", state=train("base"))
    assert trainmon("rm", "base", "branch").code == 0
    assert list(run_dir.glob("*/*")) == []


def test_rm_takes_a_killed_run_without_a_history(trainmon):
    folder = RunFolder.claim("gpt")
    folder.publish(a_status(), url="http://127.0.0.1:1", token="secret")
    change_owner(folder.path, started_seconds=-100.0)
    assert trainmon("rm", "gpt").out.endswith(": folder\n")
    assert list(RunDirectory().path.glob("*/*")) == []


def test_rm_names_what_it_could_not_remove(refusal, monkeypatch):
    def refuse(path):
        raise PermissionError("read-only")

    train()
    monkeypatch.setattr(shutil, "rmtree", refuse)
    assert refusal("rm", "gpt") == "can't remove all of gpt: read-only"
    assert len(all_histories()) == 1
