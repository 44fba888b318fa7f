import logging

import pytest
from torch.utils.data import DataLoader


def test_steps_yields_the_steps_done_until_the_plan_is_met_or_a_stop(recorder):
    seen = []
    with recorder(total_steps=5) as rec:
        for step in rec.steps():
            seen.append(step)
            if step == 1:
                rec.request_stop()
            rec.step()
        state = rec.state_dict()
        with pytest.raises(RuntimeError, match=r"steps\(\) began .* after a stop"):
            rec.steps()
    with recorder(total_steps=5) as rec:
        rec.load_state_dict(state)
        for step in rec.steps():
            seen.append(step)
            rec.step()
    assert (seen, rec.status().stop_reason) == ([0, 1, 2, 3, 4], "completed")


def test_steps_without_a_step_does_not_spin_for_ever(recorder, warnings):
    with recorder(total_steps=5) as rec, pytest.raises(RuntimeError, match=r"call rec.step\(\)"):
        list(rec.steps())
    assert "no step yet" in warnings()[0]


def test_steps_needs_a_plan_in_steps(recorder):
    with recorder(total_epochs=5) as rec, pytest.raises(ValueError, match="give total_steps"):
        rec.steps()


class Slow:
    def __init__(self, clock):
        self.clock, self.loaded = clock, []

    def __len__(self):
        return 100

    def __getitem__(self, index):
        self.clock.advance(1)
        self.loaded.append(index)
        return index


def resume_at_batch_60(recorder, clock, **options):
    with recorder() as rec:
        for index in rec.batches(DataLoader(range(100))):
            rec.step()
            if index == 59:
                state = rec.state_dict()
    data = Slow(clock)
    with recorder() as rec:
        rec.load_state_dict(state)
        for _ in rec.batches(DataLoader(data), **options):
            rec.step()
    assert rec.status().step == 100
    return data.loaded


def test_a_long_replay_shows_progress_and_names_the_quicker_way(recorder, clock, caplog):
    caplog.set_level(logging.INFO)
    assert resume_at_batch_60(recorder, clock) == list(range(100))
    lines = [text for text in caplog.messages if text.startswith("skipped")]
    assert [line.partition(".")[0] for line in lines] == [
        "skipped 5 of 60 batches, 55s left",
        "skipped 35 of 60 batches, 25s left",
    ]
    assert 'skip="indices"' in lines[0]


@pytest.mark.parametrize("skip", ["indices", " Indices "])
def test_skipping_by_indices_loads_nothing_twice(skip, recorder, clock):
    assert resume_at_batch_60(recorder, clock, skip=skip) == list(range(60, 100))


@pytest.mark.parametrize(
    ("loader", "skip", "message"),
    [
        ([1], "index", "True, False or 'indices'"),
        (iter([1]), "indices", "map-style"),
    ],
)
def test_a_skip_that_could_not_work_is_refused_on_the_first_pass(loader, skip, message, recorder):
    with recorder() as rec, pytest.raises(ValueError, match=message):
        rec.batches(loader, skip=skip)
