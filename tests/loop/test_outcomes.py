"""What a run reports is what happened, and being watched or steered changes no result."""

import copy
import json
import random
import signal
import threading
from concurrent.futures import Future
from functools import partial

import numpy as np
import pytest
import torch

from trainmon.cli.main import main


def test_an_open_torch_future_is_no_checkpoint_yet(recorder, train, action):
    future = torch.futures.Future()
    with recorder(save=action(result=future), save_every="2 steps") as rec:
        train(rec, 2)
        assert rec.status().last_checkpoint is None
        future.set_result("folder")
        assert rec.status().last_checkpoint.path == "folder"


def test_a_last_save_raises_even_if_its_callbacks_have_not_run_yet(recorder, train):
    """A future wakes those who wait for it before it calls its callbacks."""
    future, run_has_ended = Future(), threading.Event()
    future.add_done_callback(lambda _: run_has_ended.wait())
    writer = threading.Thread(target=future.set_exception, args=[OSError("disk full")])
    try:
        with pytest.raises(OSError, match="disk full"), recorder(save=lambda _: future) as rec:  # noqa: PT012
            rec.request_stop()
            train(rec, 1)
            writer.start()
    finally:
        run_has_ended.set()
        writer.join()
    assert rec.exit_code == 1


def test_a_checkpoint_request_outlives_a_stop_that_does_not_save(recorder, train):
    first, steps = Future(), []

    def save(step):
        steps.append(step)
        return first if step == 2 else None

    with recorder(save=save, save_every="2 steps") as rec:
        train(rec, 2)
        rec.request_checkpoint()
        train(rec, 1)
        rec.request_stop(save=False)
        threading.Timer(0.05, first.set_result, [None]).start()
        train(rec, 1)
    assert steps == [2, 4]


@pytest.mark.parametrize("steps_between", [0, 1])
def test_a_stop_that_saves_beats_an_earlier_one_that_does_not(
    recorder, train, action, steps_between
):
    save = action()
    with recorder(save=save) as rec:
        train(rec, 2)
        rec.request_stop(save=False)
        if steps_between:
            train(rec, 1)
        rec.request_stop()
    assert save.steps == [2 + steps_between]


def test_a_signal_counts_even_if_the_loop_leaves_before_another_step(recorder, train, action):
    save = action()
    with recorder(total_steps=1000, save=save) as rec:
        train(rec, 3)
        signal.raise_signal(signal.SIGTERM)
    assert (rec.status().stop_reason, rec.exit_code, save.steps) == ("signal", 75, [3])


def test_a_save_is_published_before_the_next_step(recorder, train, capsys, monkeypatch):
    monkeypatch.setattr("sys.argv", ["trainmon", "status", "--json"])
    with recorder(save=lambda step: f"step-{step}", save_every="1 steps") as rec:
        for step in (1, 2, 3):
            train(rec, 1)
            main()
            assert json.loads(capsys.readouterr().out)["last_checkpoint"]["step"] == step


def test_a_step_that_hangs_is_no_useful_work(recorder, train, clock):
    with recorder() as rec:
        train(rec, 6)
        clock.advance(20)
        assert rec.status().goodput_ratio == pytest.approx(6 / 26)


def test_a_failed_save_names_the_true_time_of_the_next_try(recorder, train, warnings):
    def save(step):
        if step < 40:
            raise OSError("disk full")

    with recorder(save=save, save_every="5s") as rec:
        train(rec, 40)
    assert [warning.split(":")[0] for warning in warnings()] == [
        f"the save of step {step} failed, trying again in 5s" for step in range(5, 40, 5)
    ]


def test_an_interrupted_save_promises_no_other_try(recorder, train, warnings):
    def save(step):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), recorder(save=save, save_every="1 steps") as rec:
        train(rec, 1)
    [warning] = warnings()
    assert "again" not in warning


def test_requests_during_a_long_background_save_merge(recorder, train):
    first, steps = Future(), []
    with recorder(save=lambda step: steps.append(step) or (step == 1 and first)) as rec:
        for _ in range(1500):
            rec.request_checkpoint()
            train(rec, 1)
        first.set_result(None)
        train(rec, 1)
    assert steps == [1, 1501]


def test_only_a_requested_evaluation_may_fail_without_ending_the_run(recorder, train, warnings):
    rec = recorder(evaluate=lambda step: 1 / 0, eval_every="5 steps")
    rec.request_evaluation()
    with pytest.raises(ZeroDivisionError), rec:
        train(rec, 9)
    assert rec.status().step == 5
    assert warnings()[0].startswith("an evaluation failed, and training goes on")


@pytest.mark.parametrize("cause", ["request", "timer"])
def test_an_unplanned_evaluation_changes_no_draw_and_no_mode(recorder, train, cause):
    model = torch.nn.Dropout()

    def draw():
        return random.random(), np.random.rand(), model(torch.ones(20)).tolist()

    def evaluate(step):
        draw()
        model.eval()(torch.ones(1))

    def run(**settings):
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(0)
        with recorder(**settings) as rec:
            for step in range(6):
                if step == 2 and cause == "request":
                    rec.request_evaluation()
                train(rec, 1)
                yield draw()
        assert rec.status().counters.evaluations == ("evaluate" in settings)

    every = "4s" if cause == "timer" else None
    assert list(run(evaluate=evaluate, eval_every=every)) == list(run())


def test_a_score_from_the_loops_own_evaluation_is_published(recorder, train):
    with recorder() as rec:
        train(rec, 1)
        with rec.evaluating():
            rec.record(accuracy=torch.tensor(0.5))
    assert rec.status().scalars == {"accuracy": 0.5}


@pytest.mark.parametrize("make", [torch.nn.Dropout, partial(copy.deepcopy, torch.nn.Dropout())])
def test_a_network_that_an_evaluation_makes_keeps_its_mode(recorder, train, make):
    made = []
    with recorder(evaluate=lambda step: made.append(make().eval()), eval_every="2s") as rec:
        train(rec, 2)
    assert [network.training for network in made] == [False]


def test_an_absurd_count_does_not_break_the_state(recorder, train, warnings):
    with recorder() as rec:
        train(rec, 1, tokens=2**63 - 1)
        train(rec, 1, tokens=5)
    assert rec.state_dict()["tokens"] == 5
    assert warnings()[0].startswith("not counting these tokens")
