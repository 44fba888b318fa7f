"""How attempts join into one run, and how a run is found."""

import json
import os
import shutil
import time

import pytest
import torch

import trainmon
from trainmon.runs.account import all_runs
from trainmon.runs.find import find_history
from trainmon.runtime.directory.layout import RunDirectory
from trainmon.runtime.history.attempts import all_histories, run_ids
from trainmon.runtime.history.reading import curves


def marks(run="test"):
    """Which attempt stands at each step, by both readers."""
    history, drawn = trainmon.history(run), curves(find_history(run))["series"]["scalars/mark"]
    assert history["step"].tolist() == drawn["step"] == list(range(1, len(history["step"]) + 1))
    assert history["mark"].tolist() == drawn["mean"]
    return "".join(str(int(mark)) for mark in history["mark"])


def test_where_steps_were_redone_the_later_ones_stand(attempt):
    first = attempt(1, 6)
    second = attempt(2, 5, first[3])
    assert marks() == "11122"
    attempt(3, 8, second[4])
    assert marks() == "11123333"
    events = find_history("test").events()
    assert [(e["attempt"], e["step"]) for e in events if e["kind"] == "resume"] == [(2, 3), (3, 4)]


def test_the_history_follows_the_checkpoint_that_was_loaded(attempt):
    first = attempt(1, 6)
    attempt(2, 4, first[2])
    attempt(3, 7, first[5])
    assert marks() == "1111133"


def test_a_restart_that_takes_no_step_hides_nothing(attempt):
    first = attempt(1, 4)
    attempt(2, 6, first[2])
    before = curves(find_history("test"))["revision"]
    stepless = attempt(3, 0, first[2])
    assert (marks(), curves(find_history("test"))["revision"]) == ("112222", before)
    attempt(4, 3, stepless[2])
    assert marks() == "114"
    assert curves(find_history("test"))["revision"] != before


def test_a_checkpoint_that_names_no_attempt_continues_the_latest_before_it(attempt):
    state = attempt(2, 6, attempt(1, 4)[2])[5]
    extras = json.loads(state["history"]["step"])
    del extras["process_id"]
    state["history"]["step"] = json.dumps(extras)
    attempt(3, 7, state)
    assert marks() == "1122233"


def test_a_run_whose_beginning_was_not_kept_starts_where_it_resumed(attempt):
    attempt(2, 5, attempt(1, 3, history=False)[3])
    assert trainmon.history("test")["step"].tolist() == [4, 5]


def test_a_state_that_is_loaded_inside_the_with_leaves_one_run(attempt, recorder):
    state = attempt(1, 4)[2]
    with recorder() as rec:
        rec.load_state_dict(state)
        rec.step(mark=2)
    assert (marks(), run_ids()) == ("112", [state["run_id"]])
    kinds = [event["kind"] for event in find_history("test").events() if event["attempt"] == 2]
    assert kinds[:2] == ["start", "resume"]


def test_experiments_from_one_checkpoint_keep_their_own_curves(attempt):
    base = attempt(1, 4, name="base")
    attempt(2, 5, base[3], name="low")
    attempt(3, 4, base[3], name="high")
    assert [marks(name) for name in ("base", "low", "high")] == ["1111", "11122", "1113"]
    assert marks(base[0]["run_id"]) == "1113"
    assert [marks(history.key) for history in all_histories()] == ["1111", "11122", "1113"]
    assert [e["kind"] for e in find_history("low").events()].count("end") == 1

    find_history("base").remove()
    find_history("high").remove()
    assert [(history.name, marks(history.key)) for history in all_histories()] == [("low", "11122")]
    find_history("low").remove()
    assert run_ids() == []


def test_reusing_a_name_and_pruning_leave_the_earlier_run(attempt, run_dir):
    earlier = attempt(1, 2, name="My Run")[0]["run_id"]
    for path in run_dir.rglob("*"):
        os.utime(path, 2 * (time.time() - 400 * 86400,))
    RunDirectory().prune()
    attempt(2, 3, name="My Run")
    assert marks("My Run") == marks(" my run ") == "222"
    assert marks(earlier) == marks(earlier[:8].upper()) == "11"


def test_a_branch_that_was_removed_is_not_made_up_from_another(attempt):
    base = attempt(1, 2, name="base")
    removed = attempt(2, 4, base[2], name="removed")
    attempt(3, 5, base[2], name="other")
    find_history("removed").remove()
    attempt(4, 5, removed[4], name="later")
    assert trainmon.history("later")["mark"].tolist() == [4]


def test_steps_that_no_attempt_wrote_are_a_marked_gap(attempt):
    attempt(3, 7, attempt(2, 5, attempt(1, 2)[2], history=False)[5])
    found = find_history("test")
    assert [[e["step"], e["last_step"]] for e in found.events() if e["kind"] == "gap"] == [[3, 5]]
    assert (curves(found)["gaps"], curves(found, width=8)["gaps"]) == ([[3, 5]], [[2, 6]])


def test_a_history_that_is_a_link_outlives_the_run_directory(attempt, tmp_path, monkeypatch):
    state = None
    for mark in (1, 2):
        (pod := tmp_path / f"pod-{mark}").mkdir()
        (pod / "history").symlink_to(tmp_path / "volume")
        monkeypatch.setenv("TRAINMON_DIR", str(pod))
        state = attempt(mark, 2 * mark, state)[2]
    assert marks() == "1122"


def test_a_name_follows_a_restart_that_found_it_still_held(attempt, recorder):
    with recorder() as rec:
        rec.step(mark=1)
        attempt(2, 3, rec.state_dict())
        assert (marks("test"), marks("test-2")) == ("1", "122")
    assert marks("test") == "122"


def test_a_resume_that_fails_hides_neither_the_curve_nor_the_checkpoint(recorder, tmp_path):
    def train(inputs):
        state = {"model": torch.nn.Linear(inputs, 1)}
        with recorder(state=state, checkpoints=tmp_path, total_steps=2) as rec:
            for _ in rec.steps():
                rec.step(mark=1)

    train(1)
    with pytest.raises(ValueError, match="model"):
        train(2)
    (seen,) = all_runs()
    assert (marks(), seen.condition, seen.checkpoint().step) == ("11", "failed", 2)


def test_an_attempt_of_a_newer_format_is_named_and_never_deleted(attempt):
    attempt(2, 3, attempt(1, 2, name="old")[2], name="new")
    path = find_history("new").latest.path / "attempt.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 2}))
    with pytest.raises(LookupError, match="newer trainmon"):
        trainmon.history("new")
    with pytest.raises(OSError, match="newer trainmon"):
        find_history("old").remove()
    assert (path.exists(), marks("old")) == (True, "11")


def test_a_run_that_is_not_there_or_not_the_only_one_is_named_as_such(attempt, run_dir):
    for name in ("Run", "RUN", "seed:1", "kept"):
        attempt(1, 1, name=name)
    attempt(1, 1, name="kept", history=False)
    shutil.rmtree(RunDirectory().folder("seed:1"))
    assert marks("seed:1") == "1"
    for wanted, cause in {"run": "any of", "../x": "no run named", "kept": "no history"}.items():
        with pytest.raises(LookupError, match=cause):
            trainmon.history(wanted)
    with pytest.raises(TypeError, match="name or id"):
        trainmon.history(None)
