"""The invariants in the docstring of `core/control.py`, under any order of events on any ranks."""

import random

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from tests.core.simulation import Job, Plan
from tests.support import tries
from trainmon.core.agreement import Agreement
from trainmon.core.intervals import parse_every

ORDER = ["Log", "Evaluate", "Save"]
COMMANDS = [
    ("checkpoint", {}),
    ("evaluate", {}),
    ("stop", {"save": True}),
    ("stop", {"save": False}),
    ("schedule", {"log_every": "2s"}),
]
INTERVALS = st.sampled_from(["off", "3 steps", "1 epoch", "4s", "2 steps, 2 epochs", "9s, 1 epoch"])
ANY_RANK = st.integers(0, 1023)


def planned_steps(plan, every):
    every = parse_every(every)
    lengths = [*every.steps, *(count * plan.batches for count in every.epochs)]
    steps = range(1, plan.epochs * plan.batches + 1)
    return [step for step in steps if any(step % length == 0 for length in lengths)]


class AnyRun(RuleBasedStateMachine):
    """A run that is disturbed at will, and started again until it is complete."""

    def __init__(self, ranks):
        super().__init__()
        self.ranks, self.job = ranks, None

    @initialize(
        seed=st.integers(0, 2**32),
        epochs=st.integers(1, 3),
        batches=st.integers(1, 8),
        every=st.tuples(INTERVALS, INTERVALS, INTERVALS),
        callbacks=st.frozensets(st.sampled_from(["save", "evaluate", "log"])),
        time_limit=st.none() | st.floats(25, 60),
    )
    def begin(self, seed, **plan):
        self.plan, self.rng, self.stored = Plan(self.ranks, **plan), random.Random(seed), None
        self.start()

    def start(self):
        self.job, self.asked = Job(self.plan, self.rng, self.stored), []

    def rank(self, number):
        return self.job.ranks[number % self.ranks]

    @rule(moves=st.integers(1, 60))
    def time_passes(self, moves):
        for _ in range(moves):
            self.job.move()

    @rule(rank=ANY_RANK, command=st.sampled_from(COMMANDS))
    def a_request_comes(self, rank, command):
        rank = self.rank(0 if command[0] == "schedule" else rank)  # only rank 0 serves that one
        self.asked.append((rank, rank.requests.submit(*command).id, command, rank.position.step))

    @rule(rank=ANY_RANK, during=st.sampled_from([None, "evaluations", "saves"]))
    def a_signal_comes(self, rank, during):
        for _ in range(200 if during else 0):
            if getattr(self.rank(rank).control, during).under_way:
                break
            self.job.move()
        self.rank(rank).control.ask("stop:signal")
        self.rank(rank).ring()

    @rule(rank=ANY_RANK, fate=st.sampled_from(["fails", "ends later", "fails later"]))
    def the_next_save_is_odd(self, rank, fate):
        self.rank(rank).next_save = fate

    @rule()
    def background_saves_end(self):
        for rank in self.job.running:
            if self.rng.random() < 0.8:
                rank.finish_write()

    @precondition(lambda self: not self.job.running)
    @rule()
    def it_is_run_again(self):
        self.check_the_ended_job()
        self.start()

    @invariant()
    def a_step_counts_as_saved_only_once_it_is(self):
        for rank in self.job.ranks:
            assert rank.control.saves.step == max(rank.saved, default=0)

    @invariant()
    def a_request_is_done_only_once_its_action_is(self):
        for rank, request_id, (command, parameters), since in self.asked:
            if (request := rank.requests.get(request_id)).state != "done":
                continue
            assert request.step >= since
            if command == "checkpoint" or parameters.get("save"):
                assert request.step in rank.saved or request.step == 0
            if command == "stop":
                assert rank.control.stop_reason
            if command == "evaluate":
                assert request.step in rank.evaluated
            if command == "schedule":
                assert rank.schedule.log.every.seconds == 2

    def check_the_ended_job(self):
        first = self.job.ranks[0]
        for rank in self.job.ranks:
            acted = [crossing for crossing in rank.crossings if crossing.actions]
            assert acted == [crossing for crossing in first.crossings if crossing.actions]
            assert rank.control.stop_reason == first.control.stop_reason
            assert rank.schedule.log.every == first.schedule.log.every
            assert bool(rank.error) == bool(first.error)
            assert rank.write is None or rank.error, "the exit left a save under way"
            for owner, request_id, *_ in self.asked:
                assert owner.error or owner.requests.get(request_id).state != "running"

        for crossing in first.crossings:
            ordered = [name for name in crossing.actions if name in ORDER]
            assert ordered == sorted(ordered, key=ORDER.index)

        stepped = {c.step for c in first.crossings if c.boundary == "step" and not c.was_saving}
        busy = {c.step for c in first.crossings if c.was_saving} | {first.position.step}
        due = set(planned_steps(self.plan, self.plan.every[0])) & stepped - busy
        assert due <= set(first.attempted), "a save that fell due was dropped"

        may_go_unsaved = any(
            command == ("stop", {"save": False}) for _, _, command, _ in self.asked
        )
        if not (first.error or may_go_unsaved):
            assert first.control.saves.step == first.position.step
        self.stored = first.saved.get(max(first.saved, default=0))

    def teardown(self):
        if self.job is None:
            return
        for _ in range(40):
            self.job.finish()
            self.check_the_ended_job()
            first = self.job.ranks[0]
            if first.control.stop_reason == "completed" and not first.error:
                break
            self.start()
        assert first.position.step == self.plan.epochs * self.plan.batches
        planned = planned_steps(self.plan, self.plan.every[1])
        if self.plan.time_limit and "save" not in self.plan.callbacks:
            # Such a loop saves only at a step. An epoch's evaluation that does not fit comes late.
            assert all({step, step + 1} & set(first.evaluated) for step in planned)
        else:
            assert [step for step in first.evaluated if step in planned] == planned


@pytest.mark.parametrize(("ranks", "examples"), [(1, 150), (2, 100), (7, 40)])
def test_the_invariants_hold_whatever_happens(ranks, examples):
    run_state_machine_as_test(
        lambda: AnyRun(ranks),
        settings=settings(max_examples=tries(examples), stateful_step_count=30),
    )


@pytest.mark.parametrize("ranks", [1, 3])
def test_a_run_that_is_not_finite_is_saved_only_on_request(ranks):
    for seed in range(tries(150)):
        rng = random.Random(seed)
        overflows = frozenset({rng.randint(2, 4), *range(rng.randint(6, 14), rng.randint(15, 25))})
        every = (rng.choice(["2 steps", "3s", "1 epoch"]), "4 steps", "off")
        job = Job(Plan(ranks, 4, 5, every, overflows=overflows), rng)
        for _ in range(rng.randrange(400)):
            job.move()
            if rng.random() < 0.01:
                rng.choice(job.ranks).requests.submit("checkpoint")
        if seed % 2:
            job.ranks[-1].control.ask("stop:signal")
            job.ranks[-1].ring()
        job.finish()
        first = job.ranks[0]
        assert all(rank.triggers == first.triggers for rank in job.ranks)
        assert all(why == "request" for step, why in first.triggers if step in overflows), seed
        assert first.control.saves.step not in overflows
        if first.position.step in overflows:
            assert first.control.stop_reason in ("diverged", "completed")
        else:
            assert first.control.saves.step == first.position.step


@pytest.mark.parametrize("command", ["checkpoint", "evaluate"])
def test_a_request_that_is_met_before_its_agreed_step_is_not_carried_out_again(command):
    for seed in range(tries(200)):
        rng = random.Random(seed)
        job = Job(Plan(ranks=2, epochs=1, batches=20, every=("6 steps", "4 steps", "off")), rng)
        for _ in range(rng.randrange(150)):
            job.move()
        first = job.ranks[0]
        request = first.requests.submit(command)
        job.finish()
        served = {first.requests.get(request.id).step, 20}
        assert set(first.attempted) <= {6, 12, 18} | served, seed
        assert set(first.evaluated) <= {4, 8, 12, 16} | served, seed


def disturb(job):
    job.ranks[-1].requests.submit("checkpoint")
    for _ in range(150):
        job.move()
    for _ in range(50):
        job.move(in_turn=True)
    job.ranks[1].control.ask("stop:signal")
    job.finish()


@pytest.mark.slow
def test_a_thousand_ranks_save_and_stop_at_the_same_steps():
    job = Job(Plan(ranks=1024, batches=500), random.Random(0))
    disturb(job)
    assert {rank.control.stop_reason for rank in job.ranks} == {"signal"}
    assert len({tuple(rank.saved) for rank in job.ranks}) == 1
    assert len(job.ranks[0].saved) == 2


def test_the_simulation_would_catch_a_missing_fence():
    class Fenceless(Agreement):
        def must_wait(self, step, intents, now):
            return False

    with pytest.raises(AssertionError, match="the ranks"):
        disturb(Job(Plan(ranks=4, batches=500), random.Random(1), agreement=Fenceless))
