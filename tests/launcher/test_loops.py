"""What `trainmon run` makes of each shape of loop in scripts/loops.py."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

import trainmon
from tests.launcher.support import SCRIPTS, status_of, watched

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("launcher-loops")]
roughly = partial(pytest.approx, abs=4)  # the script spends time in larger pieces


@pytest.fixture(scope="module")
def all_loops(tmp_path_factory):
    folder = tmp_path_factory.mktemp("loops")
    done = watched(SCRIPTS / "loops.py", TRAINMON_DIR=str(folder), TRAINMON_SERVE="0")
    assert done.returncode == 0, done.stderr
    codes = {name: int(code) for name, code in map(str.split, done.stdout.splitlines())}
    return SimpleNamespace(folder=folder, codes=codes, log=done.stderr)


@pytest.fixture
def run_of(all_loops, monkeypatch):
    monkeypatch.setenv("TRAINMON_DIR", str(all_loops.folder))

    def read(name, code=0):
        assert all_loops.codes[name] == code, all_loops.log
        columns = {key: list(values) for key, values in trainmon.history(name).items()}
        return SimpleNamespace(**status_of(name), history=columns)

    return read


def warnings(run):
    return [event["text"] for event in run.events if event["kind"] == "warning"]


def test_steps_waits_and_evaluations_are_told_apart(run_of):
    run = run_of("epochs_with_evaluations")
    assert (run.stop_reason, run.step, run.epoch, run.samples) == ("completed", 12, 3, 21)
    assert run.history["step_seconds"][1:] == roughly(([40, 40, 40, 35] * 3)[1:])
    assert run.phase_seconds["data"] == roughly(3 * 35 - 10)  # the first batch is start-up
    assert run.counters["evaluations"] == 3
    assert run.phase_seconds["evaluate"] + run.phase_seconds["other"] == roughly(3 * 1100)
    assert run.phase_seconds["evaluate"] == roughly(3 * 900)
    assert run.history["learning_rate"] == [0.5] * 12
    assert warnings(run) == []


def test_an_evaluation_amid_an_epoch_is_no_step_and_no_epoch(run_of):
    run = run_of("evaluations_amid_an_epoch")
    assert run.history["step_seconds"][1:] == roughly([10] * 11)
    assert (run.epoch, run.samples, run.counters["evaluations"]) == (1, 12, 3)


def test_a_loader_that_only_evaluates_never_counts_as_training(run_of):
    run = run_of("only_the_evaluation_has_a_loader")
    assert run.history["step_seconds"][1:] == roughly([10] * 5)
    assert (run.samples, run.counters["evaluations"]) == (None, 3)


def test_the_loss_of_a_step_is_the_sum_of_its_micro_batches(run_of):
    run = run_of("accumulation")
    assert (run.history["loss"], run.samples) == ([2.5, 6.5], 16)


@pytest.mark.parametrize(
    ("name", "steps", "epochs", "samples"),
    [
        ("micro_batches_drawn_at_once", 4, 2, 32),
        ("persistent_workers_left_early", 6, 2, 6),
        ("stateful_loader", 6, 2, 12),
        ("stream_with_a_costly_length", 3, 1, 6),
        ("sequence_first", 3, 1, None),
        ("gradients_in_a_worker", 4, 1, 4),
        ("no_backward", 3, 0, None),
    ],
)
def test_epochs_and_samples(run_of, name, steps, epochs, samples):
    run = run_of(name)
    assert (run.step, run.epoch, run.samples) == (steps, epochs, samples)
    assert run.counters["evaluations"] == 0


def test_of_several_loaders_one_counts_the_epochs(run_of):
    run = run_of("a_peek_and_two_loaders")
    assert (run.step, run.epoch, run.observed_epoch_batches, run.samples) == (8, 2, 4, 16)


def test_two_optimizers_on_one_batch_make_one_step_with_two_losses(run_of):
    history = run_of("critic_and_generator").history
    assert history["loss"] == [0, 1, 2, 3]
    np.testing.assert_equal(history["loss_2"], [np.nan, -1, np.nan, -3])


@pytest.mark.parametrize(
    "name",
    [
        "two_optimizers_and_no_loader",
        "optimizers_within_optimizers",
        "a_new_optimizer_each_step",
        "optimizers_in_the_backward_pass",
        "checkpointed_activations",
        "discarded_gradients",
        "scaled_with_an_overflow",
    ],
)
def test_each_step_counts_once_with_its_own_loss(run_of, name):
    run = run_of(name)
    assert run.history["loss"] == [0, 1, 2]
    assert "loss_2" not in run.history


def test_a_closure_gives_the_loss_from_before_the_step(run_of):
    assert run_of("closures").history["loss"] == [9, 9]


def test_the_next_model_of_a_sweep_is_no_divergence(run_of):
    assert run_of("sweep").step == 1200


def test_epochs_give_a_plan(run_of):
    assert run_of("planned_in_epochs").total_steps == 50


def test_a_plan_is_only_for_the_eta(run_of):
    run = run_of("past_the_plan")
    assert (run.step, run.total_steps, run.total_epochs) == (6, None, None)
    assert warnings(run) == [
        "the script goes on past the 1 epoch that the ETA went by",
        "the script goes on past the 4 steps that the ETA went by",
    ]


def test_slurms_deadline_shows_but_stops_nothing(run_of):
    run = run_of("past_slurms_deadline")
    assert (run.step, run.stop_reason, run.deadline_seconds) == (20, "completed", 0)


def test_variables_that_need_saves_are_ignored_with_the_lines_to_add(run_of):
    run = run_of("variables_that_need_saves")
    (warning,) = warnings(run)
    assert run.step == 20
    assert warning.startswith("ignoring TRAINMON_TIME_LIMIT, TRAINMON_ON_DIVERGENCE: ")
    assert "with trainmon.Recorder(state=" in warning


def test_the_guard_stops_a_run_if_asked(run_of):
    run = run_of("diverges", code=1)
    assert (run.stop_reason, run.findings[0]["since_step"]) == ("diverged", 20)
    assert run.step < 40


def test_an_exit_that_hides_an_exception_names_it(run_of):
    run = run_of("fails_through_sys_exit", code=1)
    assert (run.stop_reason, run.error) == ("error", "KeyError: 'lost'")


def test_gradients_without_an_optimizer_are_no_run(all_loops):
    assert status_of("saliency", all_loops.folder) == {}
    assert all_loops.log.count("nothing was watched") == 1


def test_a_fault_ends_the_watching_and_not_the_training(run_of, all_loops):
    assert "no longer watches" in run_of("faulty_watcher").error
    assert all_loops.log.count("training goes on unwatched") == 1
