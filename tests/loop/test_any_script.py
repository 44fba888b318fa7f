"""However a script is written and whatever upsets it, all its work happens exactly once."""

import itertools

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.loop.scripted import UPSETS, Job, Script
from tests.support import tries


def intervals(*timers):
    spellings = ["1 steps", "2 steps", "3 steps", "1 epoch", "2 epochs", *timers]
    return st.lists(st.sampled_from(spellings), max_size=2, unique=True).map(tuple)


scripts = st.builds(
    Script,
    batches=st.integers(1, 5),
    accumulation=st.integers(1, 3),
    leftover_step=st.sampled_from(["after the pass", "at the last batch"]),
    loader=st.sampled_from(["list", "stream", "stateful"]),
    total_epochs=st.none() | st.integers(1, 3),
    total_steps=st.none() | st.integers(1, 8),
    save_every=intervals("4s"),
    eval_every=intervals("6s"),
    saves_by=st.sampled_from(["callback", "due"]),
    evaluates_by=st.sampled_from(["callback", "due"]),
    save_moments=st.sampled_from([0, 0, 1, 4]),
).filter(lambda script: script.total_epochs or script.total_steps)


def work_of(script):
    """What the script does without trainmon, and the step at which each epoch ends."""
    work, epoch_ends = [], []
    for epoch in range(script.total_epochs) if script.total_epochs else itertools.count():
        for batch in range(script.batches):
            work.append((epoch, batch))
            if batch + 1 == script.batches:
                epoch_ends.append(work.count("step") + 1)
            if (batch + 1) % script.accumulation == 0 or batch + 1 == script.batches:
                work.append("step")
                if work.count("step") == script.total_steps:
                    return work, epoch_ends
        work.append(f"body {epoch}")
    return work, epoch_ends


def planned_evaluations(script):
    work, epoch_ends = work_of(script)
    sees_the_end = script.leftover_step == "after the pass" and script.batches % script.accumulation
    if script.loader == "stream" and epoch_ends == [script.total_steps] and not sees_the_end:
        epoch_ends = []  # the run is over before the stream can show that it has ended
    steps = set()
    for count, _, unit in (interval.partition(" ") for interval in script.eval_every):
        if unit:
            among = range(1, work.count("step") + 1) if unit == "steps" else epoch_ends
            steps.update(among[int(count) - 1 :: int(count)])
    return sorted(steps)


def check_evaluations(job):
    script, records = job.script, []
    if all(
        process.saved.work == process.model.work and process.is_orderly for process in job.processes
    ):
        records.append(job.evaluations)
    if (script.saves_by, script.evaluates_by) != ("callback", "due"):  # which saves first
        records.append(job.processes[-1].saved.evaluations)
    planned = planned_evaluations(script)
    # A loop that saves by itself can be stopped only at a step. So the deadline between two epochs
    # puts the callback's evaluation off until after the next one.
    is_hurried = "deadline" in job.upsets.values()
    may_be_late = is_hurried and (script.saves_by, script.evaluates_by) == ("due", "callback")
    for record in records:
        if may_be_late:
            assert all({step, step + 1} & set(dict(record)) for step in planned)
        elif "6s" in script.eval_every or "evaluate" in job.upsets.values():
            assert set(planned) <= set(dict(record))
        else:
            assert [step for step, _ in record] == planned
            assert record == Job(script).run().evaluations


def check_requests(job, process):
    for upset, step, request in process.requests():
        assert not request.is_open
        if request.state == "failed":
            assert request.error
            came_too_late = request.error.startswith(("the run ended first", "nothing was saved"))
            assert (came_too_late and step == process.model.step) or (
                upset == "evaluate" or process.has_failed_save or not process.is_orderly
            )
        elif upset == "evaluate":
            assert step <= request.step in dict(process.model.evaluations)
        elif upset == "stop unsaved":
            assert request.step == process.model.step
        elif request.path or job.latest is None:
            assert step <= request.step == job.disk[request.path][0].step


def check_ending(job, process, next_process_begins_with):
    is_unsaved = any(upset == "stop unsaved" for upset, _, _ in process.asked)
    if process.ending in ("completed", "signal", "time_limit") or (
        process.ending == "requested" and not is_unsaved
    ):
        assert next_process_begins_with.work == process.model.work


@settings(max_examples=tries(300), suppress_health_check=[HealthCheck.too_slow])
@given(
    script=scripts,
    upsets=st.dictionaries(st.integers(1, 25), st.sampled_from(UPSETS), max_size=4),
    failing_saves=st.frozensets(st.integers(1, 6), max_size=2),
)
def test_every_batch_epoch_body_and_due_evaluation_happens_once(script, upsets, failing_saves):
    job = Job(script, upsets, failing_saves).run()
    model = job.disk[job.latest][0]
    assert model.work == work_of(script)[0]

    check_evaluations(job)
    for process in job.processes:
        check_requests(job, process)
        check_ending(job, process, process.saved)
