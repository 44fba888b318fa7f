"""How attempts join into one run, and how a run is found."""

import json
import os
import time

import pytest

import trainmon
from trainmon.runtime.directory.layout import RunDirectory
from trainmon.runtime.history.attempts import all_histories, find_history, run_ids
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


def test_a_run_that_is_not_there_or_not_the_only_one_is_named_as_such(attempt):
    for name in ("Run", "RUN"):
        attempt(1, 1, name=name)
    with pytest.raises(LookupError, match=r"'run' could be any of 'Run' .*'RUN'"):
        trainmon.history("run")
    with pytest.raises(LookupError, match=r"no run named '\.\./x' .*the latest are 'RUN', 'Run'"):
        trainmon.history("../x")
    with pytest.raises(TypeError, match="name or id"):
        trainmon.history(None)
