import copy
import json
import time
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.support import FakeClock, tries
from trainmon import Recorder

VERSION_1 = json.loads((Path(__file__).parent / "state_version_1.json").read_text())


def fit(rec, loader, stop_at=None, accumulate=1, **options):
    """Returns each (epoch, batch), and (epoch, "scheduler") for the work after a pass."""
    seen = []
    with rec:
        for epoch in rec.epochs():
            for batch in rec.batches(loader, **options):
                seen.append((epoch, int(batch)))
                if batch % accumulate == accumulate - 1:
                    if rec.status().step + 1 == stop_at:
                        rec.request_stop()
                    rec.step()
            if rec.due.stop:
                break
            seen.append((epoch, "scheduler"))
    return seen


def resumed(recorder, earlier, **settings):
    rec = recorder(**settings)
    rec.load_state_dict(json.loads(json.dumps(earlier.state_dict())))
    return rec


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("stop_at", [1, 2, 4, 5, 6])
def test_a_stop_anywhere_resumes_with_the_next_batch(recorder, warnings, stop_at, accumulate):
    whole = fit(recorder(total_epochs=3), range(4), None, accumulate)
    first = recorder(total_epochs=3)
    seen = fit(first, range(4), stop_at, accumulate)
    second = resumed(recorder, first, total_epochs=3)
    assert seen + fit(second, range(4), None, accumulate) == whole
    assert (second.status().stop_reason, warnings()) == ("completed", [])


@pytest.mark.parametrize("stop_at", [2, 4, 5])
def test_a_stateful_loader_is_not_skipped(recorder, warnings, stop_at):
    from torchdata.stateful_dataloader import StatefulDataLoader

    first, loader = recorder(total_epochs=2), StatefulDataLoader(range(4))
    seen = fit(first, loader, stop_at)
    fresh = StatefulDataLoader(range(4))
    fresh.load_state_dict(loader.state_dict())
    seen += fit(resumed(recorder, first, total_epochs=2), fresh)
    assert (seen, warnings()) == (fit(recorder(total_epochs=2), range(4)), [])


def test_a_stateful_loader_saved_at_its_end_costs_no_epoch(recorder):
    class AtItsEnd:
        left = 0
        load_state_dict = None

        def __iter__(self):
            left, self.left = self.left, 3
            return iter(range(left))

    first = recorder(total_epochs=1)
    fit(first, range(3))
    second = resumed(recorder, first, total_epochs=2)
    assert fit(second, AtItsEnd()) == [(1, 0), (1, 1), (1, 2), (1, "scheduler")]


def test_skip_false_leaves_the_loader_alone(recorder, warnings):
    first = recorder(total_epochs=1)
    fit(first, range(4), stop_at=3)
    second = resumed(recorder, first, total_epochs=1)
    assert len(fit(second, range(4), skip=False)) == 5
    assert (second.status().observed_epoch_batches, warnings()) == (None, [])


def test_skipping_is_announced_and_is_start_up(recorder, clock, caplog):
    class Slow:
        def __iter__(self):
            for batch in range(10):
                clock.advance(1)
                yield batch

    first = recorder(total_epochs=1)
    fit(first, Slow(), stop_at=6)
    second = resumed(recorder, first, total_epochs=1)
    fit(second, Slow())
    status = second.status()
    assert (status.phase_seconds["startup"], status.phase_seconds["data"]) == (6, 4)
    assert (status.observed_epoch_batches, status.step_max_seconds) == (10, 1)
    assert "skipping 6 batches" in caplog.text


def test_a_finished_run_resumes_as_finished(recorder, action):
    first, save = recorder(total_steps=4), action()
    fit(first, range(10))
    second = resumed(recorder, first, total_steps=4, save=save)
    assert (fit(second, range(10)), save.steps) == ([], [])
    assert second.status().stop_reason == "completed"


def test_a_loop_without_batches_also_finds_it_finished(recorder):
    first = recorder(total_steps=4)
    fit(first, range(10))
    with resumed(recorder, first, total_steps=4) as second:
        assert second.due.stop


def test_a_loader_that_has_become_shorter_than_the_saved_place(recorder, warnings):
    first = recorder(total_epochs=3)
    fit(first, range(100), stop_at=80)
    second = resumed(recorder, first, total_epochs=3)
    fit(second, range(50))
    assert (second.status().step, second.status().observed_epoch_batches) == (180, 50)
    assert warnings() == []


def test_rates_and_counters_start_afresh_and_totals_carry_on(recorder, train):
    with recorder() as first:
        train(first, 1, tokens=10**9)
    with resumed(recorder, first) as second:
        train(second, 5, tokens=1000)
    status = second.status()
    assert (status.step, status.tokens, status.tokens_per_second) == (6, 10**9 + 5000, 1000)
    assert (status.counters.steps, status.counters.tokens) == (5, 5000)
    assert status.run_id == first.status().run_id


def test_what_restarts_cost(recorder, train, clock, monkeypatch):
    monkeypatch.setattr(time, "time", lambda: 1e9 + clock.now)
    with recorder() as rec:
        train(rec, 100)
        checkpoint = rec.state_dict()
        train(rec, 50)
    for restarts, redone, downtime, lifetime in [(1, 50, 30, 200), (2, 70, 60, 250)]:
        clock.advance(30)
        with recorder() as rec:
            rec.load_state_dict(checkpoint)
            train(rec, 20)
        status = rec.status()
        assert (status.restarts, status.redone_steps) == (restarts, redone)
        assert (status.downtime_seconds, status.goodput_ratio) == (downtime, 120 / lifetime)


def test_a_state_of_format_version_1_opens_whole(recorder):
    rec = recorder(total_epochs=4)
    rec.load_state_dict(VERSION_1)
    status, again = rec.status(), rec.state_dict()
    assert (status.step, status.epoch, status.total_steps, status.tokens) == (250, 2, 400, 256_000)
    for key in VERSION_1.keys() - {"history", "format_version"}:
        assert again[key] == VERSION_1[key]
    assert fit(rec, range(100))[0] == (2, 50)


@pytest.mark.parametrize(
    ("state", "message"),
    [
        (None, "not a trainmon state"),
        ({"model": {}, "recorder": VERSION_1}, "not a trainmon state"),
        (VERSION_1 | {"format_version": 3}, "newer trainmon"),
        (VERSION_1 | {"format_version": 2}, "damaged at history.step"),
        (VERSION_1 | {"run_id": "../../etc"}, "damaged at run_id"),
        (VERSION_1 | {"place": VERSION_1["place"] | {"step": -1}}, "damaged at place.step"),
        (VERSION_1 | {"history": {}}, "damaged at history"),
    ],
)
def test_a_damaged_or_newer_state_is_refused(recorder, state, message):
    with pytest.raises(ValueError, match=message):
        recorder().load_state_dict(state)


def paths(data, prefix=()):
    for key, value in data.items():
        yield (*prefix, key)
        if isinstance(value, dict):
            yield from paths(value, (*prefix, key))


JUNK = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner),
    max_leaves=4,
)


@settings(max_examples=tries(150), suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(path=st.sampled_from(list(paths(VERSION_1))), junk=st.integers(0, 10**18) | JUNK)
def test_any_damage_is_refused_whole_or_does_no_harm(path, junk):
    state = parent = copy.deepcopy(VERSION_1)
    for key in path[:-1]:
        parent = parent[key]
    parent[path[-1]] = junk
    clock = FakeClock()
    rec = Recorder(total_epochs=4, serve=False, progress=False, clock=clock)
    try:
        rec.load_state_dict(state)
    except ValueError:
        assert (rec.status().step, rec.status().restarts) == (0, 0)
        return
    with rec:
        for _ in range(3):
            clock.advance(40)
            rec.step(tokens=1)
    assert json.dumps([rec.status().to_json(), rec.state_dict()], allow_nan=False)


def test_every_state_has_the_same_keys(recorder):
    """torch.distributed.checkpoint loads only the keys of the fresh state."""
    assert set(paths(recorder().state_dict())) == set(paths(VERSION_1))


def test_loading_after_a_step_is_refused(recorder, train):
    with recorder() as rec:
        train(rec, 1)
        with pytest.raises(RuntimeError, match="before the first"):
            rec.load_state_dict(VERSION_1)
