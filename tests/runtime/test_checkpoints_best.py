"""Scores in the markers, the best checkpoint, asides, and damaged checkpoints."""

import copy
import json
import math
import pickle
from concurrent.futures import Future

import pytest

from trainmon.runtime.checkpoints import Checkpoints, Goal, folder_of

MARKER = ".trainmon-checkpoint.json"


def write(path):
    (path / "weights").write_text("w")


def save(checkpoints, step, loss=None, is_aside=False):
    scalars = None if loss is None else {"loss": loss}
    return folder_of(checkpoints).save(step, write, alone=False, scalars=scalars, is_aside=is_aside)


def steps(folder):
    return sorted(path.name.removeprefix("step-").lstrip("0") for path in folder.iterdir())


@pytest.fixture
def checkpoints(tmp_path):
    return Checkpoints(tmp_path, keep=1, best="min loss")


def test_the_public_class_is_thin(checkpoints):
    public = [name for name in dir(checkpoints) if not name.startswith("_")]
    assert public == ["best", "folder", "latest", "save"]


def test_it_can_be_copied_and_pickled_during_a_run(checkpoints):
    best = save(checkpoints, 1, 0.5)
    with folder_of(checkpoints).claimed():
        assert pickle.loads(pickle.dumps(checkpoints)).best() == best
        assert copy.deepcopy(checkpoints).best() == best


def test_it_can_be_pointed_at_another_folder(checkpoints, tmp_path):
    checkpoints.folder = tmp_path / "other"
    assert save(checkpoints, 1) == tmp_path / "other/step-00000001"


def test_a_folder_comes_from_a_name_a_path_or_a_checkpoints(checkpoints, tmp_path):
    assert {folder_of(given).path for given in (checkpoints, tmp_path, str(tmp_path))} == {tmp_path}
    assert (folder_of(checkpoints).goal.name, folder_of(tmp_path).goal) == ("loss", None)


@pytest.mark.parametrize(
    ("given", "error"),
    [(True, TypeError), (None, TypeError), ("", ValueError), (" ", ValueError)],
)
def test_what_is_no_folder_is_refused(given, error):
    with pytest.raises(error, match=r"checkpoints.* a folder"):
        folder_of(given)


@pytest.mark.parametrize(
    ("text", "meant"),
    [
        ("min eval_loss", "min eval_loss"),
        ("  MIN \t Eval_Loss ", "min Eval_Loss"),
        ("min:eval_loss", "min eval_loss"),
        ("Max : val/top 1", "max val/top 1"),
        ("minimize max:error", "min max:error"),
        ("maximise min", "max min"),
    ],
)
def test_a_goal_is_read_as_people_type_it(text, meant):
    assert str(Goal.parse(text)) == meant


@pytest.mark.parametrize("name", ["eval_loss", "min_loss", "maximal reward"])
def test_a_bare_name_is_ambiguous(tmp_path, name):
    with pytest.raises(ValueError, match=f"write 'min {name}' or 'max {name}'"):
        Checkpoints(tmp_path, best=name)


@pytest.mark.parametrize("best", ["", " ", "min", "MAX: ", True, ("min", "loss")])
def test_a_goal_needs_a_direction_and_a_name(tmp_path, best):
    with pytest.raises((TypeError, ValueError), match="such as 'min eval_loss'"):
        Checkpoints(tmp_path, best=best)


def test_only_a_finite_and_strictly_better_value_beats_a_record():
    values = [-math.inf, 0.0, 1.0, 2.0, math.inf, math.nan]
    for text, winner in (("min x", 0.0), ("max x", 2.0)):
        goal = Goal.parse(text)
        assert [value for value in values if goal.beats(value, 1.0)] == [winner]
        for record in (None, math.nan):
            assert [value for value in values if goal.beats(value, record)] == [0.0, 1.0, 2.0]


@pytest.mark.filterwarnings("error")
def test_the_marker_is_strict_json_with_the_numbers_and_the_time(checkpoints, monkeypatch):
    import torch

    monkeypatch.setattr("time.time", lambda: 1234.5)
    numbers = {"loss": torch.tensor(0.5, requires_grad=True), "n": 3, "a": math.inf, "b": -math.inf}
    rest = {"nan": math.nan, "text": "cpu", "none": None, "many": torch.ones(2), "huge": 10**400}
    path = checkpoints.save(1, write, scalars=numbers | rest)

    assert json.loads((path / MARKER).read_text(), parse_constant=pytest.fail)["format"] == 1
    [entry] = folder_of(checkpoints).newest_first()
    assert str(entry.scalars) == "{'loss': 0.5, 'n': 3.0, 'a': inf, 'b': -inf, 'nan': nan}"
    assert entry.timestamp_seconds == 1234.5


def test_a_background_save_records_the_scalars_of_its_start(checkpoints):
    upload, scalars = Future(), {"loss": 1.0}
    checkpoints.save(1, lambda path: write(path) or upload, scalars=scalars)
    scalars["loss"] = 2.0
    upload.set_result(None)
    assert folder_of(checkpoints).best().scalars == {"loss": 1.0}


@pytest.mark.parametrize("extra", [{}, {"scalars": [1], "best": 2, "timestamp_seconds": "noon"}])
def test_a_marker_opens_without_its_optional_fields(checkpoints, extra):
    path = save(checkpoints, 1)
    released = {"format": 1, "name": path.name, "step": 1, "order": 5 * 10**9}
    (path / MARKER).write_text(json.dumps(released | extra))
    [entry] = folder_of(checkpoints).newest_first()
    assert (entry.timestamp_seconds, entry.scalars, entry.is_aside) == (5, {}, False)


def test_scalars_that_have_no_names_are_refused(checkpoints):
    with pytest.raises(TypeError, match="scalars must be a dict"):
        checkpoints.save(1, write, scalars=0.5)


@pytest.mark.parametrize(
    ("scalars", "words"), [({"Loss ": 1}, "is spelled 'Loss '"), ({"loss": [1]}, "not one number")]
)
def test_a_score_that_can_not_count_is_named_once(checkpoints, caplog, scalars, words):
    for step in (1, 2):
        checkpoints.save(step, write, scalars=scalars)
    assert (checkpoints.best(), caplog.text.count(words)) == (None, 1)


@pytest.mark.parametrize(("best", "step"), [("min loss", 2), ("max loss", 3)])
def test_the_best_stays_beside_the_newest_across_restarts(tmp_path, best, step):
    losses = [2, 1, 3, 1, 3, math.nan, math.inf, -math.inf, None]
    for number, loss in enumerate(losses, start=1):
        save(Checkpoints(tmp_path, keep=2, best=best), number, loss)
    assert steps(tmp_path) == [str(step), "8", "9"]
    assert Checkpoints(tmp_path).best() == tmp_path / f"step-{step:08d}"


def test_without_a_goal_there_is_no_best(tmp_path):
    assert Checkpoints(tmp_path / "missing", best="min loss").best() is None
    save(tmp_path, 1, 0.5)
    assert Checkpoints(tmp_path).best() is None


@pytest.mark.parametrize("best", [None, "min los"])
def test_a_restart_that_forgets_or_misspells_the_goal_keeps_the_best(checkpoints, tmp_path, best):
    first = save(checkpoints, 1, 0.1)
    for step in (2, 3, 4):
        save(Checkpoints(tmp_path, keep=1, best=best), step, 0.5)
    assert steps(tmp_path) == ["1", "4"]
    assert Checkpoints(tmp_path).best() == first


def test_a_new_goal_replaces_the_old_one_for_good(tmp_path):
    first = save(Checkpoints(tmp_path, keep=1, best="min loss"), 1, 9)
    save(Checkpoints(tmp_path, keep=1, best="max loss"), 2, 5)
    for step in (3, 4):
        save(Checkpoints(tmp_path, keep=1), step, 1)
    assert Checkpoints(tmp_path).best() == first


@pytest.mark.parametrize("loss", [None, 0.9])
def test_the_best_outlives_a_copy_of_its_step_that_lacks_its_score(checkpoints, loss):
    best, again = save(checkpoints, 1, 0.5), save(checkpoints, 1, loss)
    assert (checkpoints.best(), checkpoints.latest()) == (best, again)


@pytest.mark.parametrize("was_aside", [False, True])
def test_a_copy_with_the_same_score_takes_over(checkpoints, tmp_path, was_aside):
    save(checkpoints, 1, 0.5, is_aside=was_aside)
    assert save(checkpoints, 1, 0.5) == checkpoints.best()
    assert steps(tmp_path) == ["1.2"]


@pytest.mark.parametrize("was_aside", [False, True])
def test_an_aside_with_the_same_score_does_not(checkpoints, tmp_path, was_aside):
    first = save(checkpoints, 1, 0.5, is_aside=was_aside)
    save(checkpoints, 1, 0.5, is_aside=True)
    assert checkpoints.best() == first
    save(checkpoints, 2)
    assert steps(tmp_path) == ["1", "2"]


def test_an_aside_is_only_ever_the_best(checkpoints, tmp_path, caplog):
    latest = save(checkpoints, 5, 0.9)
    for step, loss in ((5, 0.8), (3, 0.7), (7, 0.6)):
        aside = save(checkpoints, step, loss, is_aside=True)
        assert (checkpoints.latest(), checkpoints.best()) == (latest, aside)
        listed = [(entry.path, entry.is_aside) for entry in folder_of(checkpoints).newest_first()]
        assert listed == [(aside, True), (latest, False)]
    save(checkpoints, 6)
    assert steps(tmp_path) == ["6", "7"]
    assert "supersede" not in caplog.text


def test_a_beaten_aside_goes_even_where_all_are_kept(tmp_path):
    checkpoints = Checkpoints(tmp_path, keep=None, best="min loss")
    save(checkpoints, 1, 0.5, is_aside=True)
    assert checkpoints.latest() is None
    save(checkpoints, 2, 0.4)
    assert steps(tmp_path) == ["2"]


def test_a_damaged_checkpoint_is_set_apart_for_good(checkpoints, tmp_path):
    folder = folder_of(checkpoints)
    for _ in range(2):
        save(checkpoints, 1, 0.1)
        path = folder.mark_damaged(folder.best())
        assert (path / "weights").exists()
        assert folder.newest_first() == []
    save(checkpoints, 2, 0.5)
    assert steps(tmp_path) == ["1.damaged", "1.damaged.2", "2"]
