import itertools

import pytest

from trainmon import Due


class Loader:
    def __init__(self, yields, declares=None):
        self.yields, self.declares = yields, declares

    def __iter__(self):
        return iter(range(self.yields))

    def __len__(self):
        if self.declares is None:
            raise TypeError("no len()")
        return self.declares


@pytest.fixture
def fit(clock):
    def run(rec, loader, accumulate=1):
        for _ in rec.epochs():
            for index, _ in enumerate(rec.batches(loader), start=1):
                clock.advance(1 / accumulate)
                if index % accumulate == 0:
                    rec.step()
            if rec.due.stop:
                break

    return run


def test_a_spent_generator_ends_the_run(recorder, fit, action, warnings):
    save = action()
    with recorder(total_steps=100, save=save) as rec:
        fit(rec, (n for n in range(10)))
    assert (rec.status().step, rec.status().stop_reason) == (10, "data_exhausted")
    assert save.steps == [10]
    assert ["ran out at step 10 of 100" in warning for warning in warnings()] == [True]


def test_a_bare_pass_that_ends_short_of_the_plan_says_so(recorder, action, warnings):
    save = action()
    with recorder(total_steps=100, save=save) as rec:
        for _ in rec.batches(n for n in range(10)):
            rec.step()
    assert (rec.status().stop_reason, save.steps, len(warnings())) == ("data_exhausted", [10], 1)


def test_epochs_do_not_spin_over_a_spent_loader_that_we_never_see(recorder):
    loader, epochs = iter(range(10)), []
    with recorder(total_steps=100) as rec:
        for epoch in rec.epochs():
            epochs.append(epoch)
            for _ in loader:
                rec.step()
    assert (epochs, rec.status().stop_reason) == ([0, 1], "data_exhausted")


def test_an_empty_first_pass_is_an_error(recorder, fit):
    with pytest.raises(ValueError, match="yielded nothing"), recorder(total_steps=5) as rec:
        fit(rec, [])


@pytest.mark.parametrize(("declares", "yields"), [(9846, 4283), (100, 110), (None, 50)])
def test_the_true_length_is_learned(recorder, fit, warnings, declares, yields):
    seen, states = [], []

    def save(step):
        seen.append(rec.status())
        states.append(rec.state_dict())

    with recorder(total_epochs=3, save=save, save_every="1 epoch") as rec:
        fit(rec, Loader(yields, declares))
    assert [status.step for status in seen] == [yields, 2 * yields, 3 * yields]
    first = seen[0]
    assert (first.declared_epoch_batches, first.observed_epoch_batches) == (declares, yields)
    assert (first.total_steps, first.progress_ratio) == (3 * yields, pytest.approx(1 / 3))
    assert first.eta_seconds == pytest.approx(2 * yields)

    with recorder(total_epochs=3) as resumed:
        resumed.load_state_dict(states[0])
        assert resumed.status().total_steps == 3 * yields
        fit(resumed, Loader(yields, declares))
    assert resumed.status().step == 3 * yields
    named = [f"declares {declares} batches but yielded {yields}" in text for text in warnings()]
    assert named == ([True] if declares else [])


def test_an_unknown_plan_gives_no_eta(recorder, clock):
    with recorder(total_epochs=3) as rec:
        for _ in rec.batches(Loader(50)):
            clock.advance(1)
            rec.step()
            status = rec.status()
            assert (status.total_steps, status.progress_ratio, status.eta_seconds) == (None,) * 3


def test_a_loader_that_runs_over_never_passes_its_plan(recorder):
    ratios = []
    with recorder(total_epochs=2) as rec:
        for _ in rec.batches(Loader(110, declares=100)):
            rec.step()
            ratios.append(rec.status().progress_ratio)
    assert max(ratios) == 0.5


def test_a_plan_in_epochs_counts_optimizer_steps(recorder, fit):
    plans = []
    with recorder(total_epochs=5, log=plans.append, log_every="3 steps") as rec:
        fit(rec, range(40), accumulate=4)
    assert {status.total_steps for status in plans} == {50}


def test_the_first_plan_reached_ends_the_run(recorder, fit):
    for plan, steps in [({"total_steps": 15}, 15), ({"total_steps": 99}, 20)]:
        with recorder(total_epochs=2, **plan) as rec:
            fit(rec, range(10))
        assert (rec.status().step, rec.status().total_steps) == (steps, steps)


def test_with_no_plan_there_is_one_pass(recorder, fit):
    with recorder() as rec:
        fit(rec, range(7))
    assert (rec.status().step, rec.status().stop_reason) == (7, "completed")


def test_epoch_actions_follow_the_body_and_name_the_next_epoch(recorder):
    events = []

    def save(step):
        events.append(("save", rec.state_dict()["place"]["epoch"]))

    with recorder(total_epochs=2, save=save, save_every="1 epoch") as rec:
        for epoch in rec.epochs():
            for _ in rec.batches(range(3)):
                rec.step()
            events.append(("scheduler", epoch))
    assert events == [("scheduler", 0), ("save", 1), ("scheduler", 1), ("save", 2)]


def test_with_only_batches_an_epoch_ends_with_its_pass(recorder, action):
    evaluate = action()
    with recorder(total_epochs=2, evaluate=evaluate, eval_every="1 epoch") as rec:
        for passes in (1, 2, 2):
            for _ in rec.batches(range(3)):
                rec.step()
            assert evaluate.steps == [3, 6][:passes]


def test_a_plan_that_ends_with_an_epoch_gets_its_evaluation(recorder, fit, action):
    evaluate = action()
    with recorder(total_steps=20, evaluate=evaluate, eval_every="1 epoch") as rec:
        fit(rec, range(10))
    assert evaluate.steps == [10, 20]


def test_an_action_fires_once_where_a_step_and_an_epoch_meet(recorder, fit, action):
    save, evaluate = action(), action()
    every = ["5 steps", "1 epoch"]
    settings = {"save": save, "evaluate": evaluate, "save_every": every, "eval_every": every}
    with recorder(total_epochs=2, **settings) as rec:
        fit(rec, range(10))
    assert save.steps == evaluate.steps == [5, 10, 15, 20]


@pytest.mark.parametrize(
    ("looks", "steps"),
    [("after the pass", [3, 6]), ("before the pass", [3, 6]), ("after each step", [4, 6])],
)
def test_a_loop_finds_an_epoch_save_wherever_it_looks(recorder, warnings, looks, steps):
    saved = []

    def look(place):
        if place in (looks, "at the end") and rec.due.save:
            with rec.saving():
                saved.append(rec.status().step)

    with recorder(total_epochs=2, save_every="1 epoch") as rec:
        for _ in rec.epochs():
            look("before the pass")
            for _ in rec.batches(range(3)):
                rec.step()
                look("after each step")
            look("after the pass")
        look("at the end")
    assert (saved, warnings(), rec.due) == (steps, [], Due(stop=True))


def test_a_stop_waits_for_the_optimizer_step(recorder):
    seen = []
    with recorder() as rec:
        for batch in rec.batches(range(1, 100)):
            seen.append(batch)
            if batch == 6:
                rec.request_stop()
            if batch % 4 == 0:
                rec.step()
        assert seen[-1] == 8
        with pytest.raises(RuntimeError, match=r"if rec\.due\.stop: break"):
            rec.batches(range(3))


def test_the_sampler_is_told_the_epoch(recorder):
    from torch.utils.data import DataLoader, DistributedSampler

    def loader():
        return DataLoader(range(8), 8, sampler=DistributedSampler(range(8), 1, 0))

    ours, theirs = loader(), loader()
    with recorder(total_epochs=3) as rec:
        for epoch in rec.epochs():
            theirs.sampler.set_epoch(epoch)
            for batch in rec.batches(ours):
                assert batch.tolist() == next(iter(theirs)).tolist()
                rec.step()
    assert ours.sampler.epoch == 2


def test_batches_inside_an_evaluation_count_nothing(recorder, fit):
    def evaluate(step):
        return {"seen": sum(1 for _ in rec.batches(range(500)))}

    with recorder(total_epochs=1, evaluate=evaluate, eval_every="2 steps") as rec:
        fit(rec, range(5))
    assert (rec.status().scalars, rec.status().observed_epoch_batches) == ({"seen": 500}, 5)


@pytest.mark.parametrize("with_epochs", [False, True])
def test_a_validation_pass_outside_an_evaluation_costs_no_training(recorder, warnings, with_epochs):
    training, validation = range(100), range(10)
    with recorder(total_epochs=4) as rec:
        for _ in rec.epochs() if with_epochs else range(4):
            for _ in rec.batches(training):
                rec.step()
            list(rec.batches(validation))
    assert (rec.status().step, rec.status().observed_epoch_batches) == (400, 100)
    assert ["rec.evaluating()" in warning for warning in warnings()] == [True]


def test_an_endless_loop_of_passes_does_not_spin(recorder, monkeypatch):
    def script():
        while True:
            for _ in rec.batches(range(3)):
                rec.step()

    monkeypatch.setattr("trainmon.loop.plain._MAX_PASSES_AFTER_THE_END", 100)
    with pytest.raises(RuntimeError, match=r"rec\.due\.stop"), recorder(total_steps=5) as rec:
        script()


@pytest.mark.parametrize("asker", ["evaluate", "body"])
def test_early_stopping_takes_no_further_step(recorder, action, asker):
    def ask(place):
        if place == asker:
            rec.request_stop()

    save = action()
    settings = {"evaluate": lambda step: ask("evaluate"), "eval_every": "1 epoch"}
    with recorder(total_epochs=9, save=save, **settings) as rec:
        for _ in rec.epochs():
            for _ in rec.batches(range(3)):
                rec.step()
            ask("body")
    assert (save.steps, rec.status().stop_reason) == ([3], "requested")


def test_batches_drawn_in_groups_leave_no_step_untimed(recorder, clock):
    with recorder(total_epochs=2) as rec:
        for _ in rec.epochs():
            batches = rec.batches(range(10))
            while list(itertools.islice(batches, 4)):
                clock.advance(1)
                rec.step()
    assert (rec.status().seconds_per_step, rec.status().phase_seconds["compute"]) == (1, 6)


def test_a_loop_that_never_calls_step_is_told_and_does_not_spin(recorder, warnings):
    def forget_step():
        for _ in rec.epochs():
            for _ in rec.batches(range(3000)):
                pass

    with pytest.raises(RuntimeError, match=r"rec\.step\(\)"), recorder(total_steps=9) as rec:
        forget_step()
    assert len(warnings()) == 1


def test_a_step_on_the_batches_left_over_after_a_pass(recorder, clock):
    with recorder(total_epochs=2) as rec:
        for _ in rec.epochs():
            for index, _ in enumerate(rec.batches(range(10)), start=1):
                clock.advance(1)
                if index % 4 == 0:
                    rec.step()
            rec.step()
    status = rec.status()
    assert (status.step, status.total_steps, status.counters.step_seconds) == (6, 6, 20)
