import pytest

from trainmon import Due


def test_a_timer_restarts_when_its_action_ends(recorder, train, action):
    save = action(seconds=5)
    with recorder(total_steps=35, save=save, save_every="10s") as rec:
        train(rec, 35)
    assert save.steps == [10, 20, 30, 35]
    assert (rec.status().stop_reason, rec.exit_code) == ("completed", 0)


def test_time_and_steps_add_up_and_any_save_restarts_the_timer(recorder, train, action):
    save = action()
    with recorder(total_steps=40, save=save, save_every="10s, 15 steps") as rec:
        train(rec, 40)
    assert save.steps == [10, 15, 25, 30, 40]
    counts = {trigger: n for trigger, n in rec.status().counters.checkpoints.items() if n}
    assert counts == {"time": 3, "steps": 2}


def test_missed_intervals_fire_once(recorder, train, action):
    save = action()
    with recorder(save=save, save_every="10s") as rec:
        train(rec, 1, seconds=95)
        train(rec, 10)
    assert save.steps == [1, 11]


def test_the_order_is_log_evaluate_save(recorder, train):
    calls = []
    every = {f"{kind}_every": "2 steps" for kind in ("save", "eval", "log")}
    callbacks = {
        name: lambda _, name=name: calls.append(name) for name in ("save", "evaluate", "log")
    }
    with recorder(total_steps=2, **every, **callbacks) as rec:
        assert train(rec, 2) == Due(stop=True)
    assert calls == ["log", "evaluate", "save"]


def test_set_up_before_the_first_pass_starts_no_timer(recorder, clock, action):
    save = action()
    with recorder(save=save, save_every="10s") as rec:
        clock.advance(100)
        for _ in rec.batches(range(12)):
            clock.advance(1)
            rec.step()
    assert save.steps == [10, 12]
    assert rec.status().phase_seconds["startup"] == 100
    assert rec.status().step_max_seconds == 1


def test_a_loop_without_callbacks_is_told_what_is_due(recorder, clock):
    saved, evaluated = [], []
    with recorder(total_steps=25, save_every="10 steps", eval_every="12s") as rec:
        for step in range(1, 26):
            clock.advance(1)
            due = rec.step()
            if due.evaluate:
                with rec.evaluating():
                    evaluated.append(step)
                    clock.advance(30)
            if due.save:
                with rec.saving() as saving:
                    saved.append(step)
                    saving.path = f"/checkpoints/{step}"
                assert not rec.due.save
    assert (saved, evaluated) == ([10, 20, 25], [12, 24])
    assert rec.status().last_checkpoint.path == "/checkpoints/25"
    assert rec.status().seconds_per_step == 1


def test_an_ignored_last_save_warns_only_where_saves_were_scheduled(recorder, train, warnings):
    with recorder(total_steps=3) as rec:
        assert train(rec, 3) == Due(save=True, stop=True)
    assert warnings() == []
    with recorder(total_steps=3, save_every="1h") as rec:
        train(rec, 3)
    assert rec.due.save
    assert ["rec.saving()" in warning for warning in warnings()] == [True]
    assert rec.status().last_checkpoint is None


def test_leaving_early_saves_and_an_exception_does_not(recorder, train, action):
    save = action()
    with recorder(total_steps=100, save=save) as rec:
        train(rec, 3)
    with pytest.raises(ZeroDivisionError), recorder(save=save) as rec:
        train(rec, 5).stop / 0
    assert save.steps == [3]
    assert (rec.status().stop_reason, rec.exit_code) == ("error", 1)
    assert rec.status().error == "ZeroDivisionError: division by zero"


def test_exiting_with_the_exit_code_inside_the_with_is_no_error(recorder, train):
    def script():
        with rec:
            train(rec, 100)
            raise SystemExit(rec.exit_code)

    rec = recorder(time_limit="10s")
    with pytest.raises(SystemExit, match="75"):
        script()
    assert rec.status().stop_reason == "time_limit"


def test_a_loop_that_ignores_a_stop_is_told_once_and_loses_nothing(
    recorder, train, action, warnings
):
    save = action()
    with recorder(total_steps=2, save=save) as rec:
        for _ in range(5):
            train(rec, 1)
    assert save.steps == [2, 5]
    assert ["if rec.due.stop: break" in warning for warning in warnings()] == [True]


@pytest.mark.parametrize(
    ("save_seconds", "interval"), [(0.001, 60), (18, 1800), (10_000, 7200)], ids=str
)
def test_auto_follows_young_and_daly_within_bounds(recorder, train, action, save_seconds, interval):
    save = action(save_seconds)
    with recorder(save=save, save_every="auto", mtbf="25h") as rec:
        train(rec, (300 + interval) // 4 + 1, seconds=4)
        assert rec.status().save_interval_seconds == pytest.approx(interval)
        assert save.steps[0] == 75
        assert save.steps[1] - 75 in (interval // 4, interval // 4 + 1)


def test_the_default_log_is_one_line_on_the_logger(recorder, train, caplog):
    with recorder(total_steps=100) as rec:
        train(rec, 60, loss=0.25)
        assert rec.due == Due(log=True)
    assert len([line for line in caplog.messages if "step 60/100" in line and "0.25" in line]) == 1
