"""Builds the `Status` of a run, and its report to the other ranks. Safe on any thread."""

import time
from dataclasses import replace
from typing import TYPE_CHECKING

from trainmon.core.eta import Eta
from trainmon.core.status import Counters, FrozenDict, Status
from trainmon.loop.device import watch_of
from trainmon.loop.run import Run
from trainmon.runtime import cuda
from trainmon.runtime.distributed.peers import Share, add_known

if TYPE_CHECKING:
    from trainmon.core.stragglers import Report


def snapshot(run: Run) -> Status:
    if run.final_status:
        return run.final_status
    allocated, reserved = (None, None) if run.device is None else cuda.memory_bytes(run.device)
    with run.lock:
        run.fold()
        now, timestamp = run.clock(), time.time()
        position, steps, control = run.position, run.steps, run.control
        saves, deadline = control.saves, run.schedule.deadline
        step, planned_steps = position.step, position.planned_steps()
        phase_seconds = run.timeline.totals(now)
        elapsed = sum(phase_seconds.values())
        lifetime = run.past.elapsed_seconds + elapsed
        productive = run.productive_seconds()
        mean = steps.mean_seconds()
        p50, p95, longest = steps.percentile_seconds(0.5, 0.95, 1)
        job, health = job_share(run), run.device_health
        eta = _eta(run, now, step, planned_steps)
        status = Status(
            name=run.name,
            run_id=run.id,
            host=run.host,
            job_id=run.job.label if run.job else None,
            timestamp_seconds=timestamp,
            phase=run.timeline.phase,
            stalled=run.stall() is not None,
            stop_reason=control.stop_reason,
            error=control.error,
            last_progress_timestamp_seconds=timestamp - (now - run.timeline.last_progress),
            step=step,
            total_steps=planned_steps,
            epoch=position.epoch,
            total_epochs=position.total_epochs,
            progress_ratio=min(1.0, step / planned_steps) if planned_steps else None,
            declared_epoch_batches=position.declared_batches,
            observed_epoch_batches=position.observed_batches,
            samples=add_known(run.earlier_samples, job.samples),
            tokens=add_known(run.earlier_tokens, job.tokens),
            scalars=FrozenDict(run.scalars.numbers()),
            seconds_per_step=mean,
            step_p50_seconds=p50,
            step_p95_seconds=p95,
            step_max_seconds=longest,
            samples_per_second=job.samples_per_second,
            tokens_per_second=job.tokens_per_second,
            mfu_ratio=_mfu(run, job),
            eta_seconds=eta.seconds if eta else None,
            eta_low_seconds=eta.low_seconds if eta else None,
            eta_high_seconds=eta.high_seconds if eta else None,
            deadline_seconds=max(0.0, deadline.at - now) if deadline else None,
            finishes_before_deadline=_finishes_in_time(run, now, eta),
            elapsed_seconds=elapsed,
            phase_seconds=FrozenDict(phase_seconds),
            schedule=FrozenDict(
                (setting, str(cadence.every) if cadence.every else None)
                for setting, cadence in run.schedule.by_setting.items()
            ),
            save_interval_seconds=run.schedule.save.expected_seconds(
                mean, position.steps_per_epoch()
            ),
            can_save="save" in run.callbacks or any(saves.counts.values()),
            last_checkpoint=saves.last,
            last_good_checkpoint=run.watcher.good_checkpoint if run.watcher else None,
            save_in_flight=saves.in_flight_since is not None,
            unsaved_steps=step - saves.step,
            unsaved_seconds=steps.seconds - saves.saved_step_seconds,
            last_evaluation_seconds=control.evaluations.last_seconds,
            restarts=run.past.restarts,
            redone_steps=run.past.redone_steps,
            downtime_seconds=run.past.downtime_seconds,
            goodput_ratio=min(1.0, productive / lifetime) if step and lifetime else None,
            world_size=run.peers.size,
            ranks=run.peers.summary,
            host_memory_bytes=run.host_memory_bytes,
            device_allocated_bytes=allocated,
            device_reserved_bytes=reserved,
            device_starved_ratio=run.device_time.starved_ratio,
            device_utilization_ratio=health.utilization_ratio,
            device_power_watts=health.power_watts,
            device_temperature_celsius=health.temperature_celsius,
            device_clock_ratio=health.clock_ratio,
            device_throttle_reasons=health.throttle_reasons,
            counters=Counters(
                steps=steps.count,
                samples=job.samples,
                tokens=job.tokens,
                step_seconds=steps.seconds,
                step_buckets=steps.cumulative_buckets(),
                checkpoints=FrozenDict(saves.counts),
                checkpoint_failures=saves.failures,
                evaluations=control.evaluations.count,
                allocator_retries=health.allocator_retries,
            ),
        )
        run.outputs.post(run.findings.examine(status, saves.failing, now))
        return replace(status, findings=run.findings.open, events=tuple(run.outputs.recent))


def freeze(run: Run) -> Status:
    """Ends the run: from now on, this is its status."""
    status = snapshot(run)
    run.final_status = replace(status, phase="ended", stalled=run.control.stop_reason == "stalled")
    return run.final_status


def report(run: Run) -> "Report":
    from trainmon.core.stragglers import Report  # one process alone has no need of NumPy

    timed, health, watch = run.device_time, run.device_health, watch_of(run)
    optimizer = watch.optimizer if watch else None
    with run.lock:
        run.fold()
        return Report(
            training=run.timeline.pause is None
            and run.control.saves.in_flight_since is None
            and not run.is_profiled,
            steps=run.steps.count,
            step_seconds=run.steps.percentile_seconds(0.5)[0],
            data_seconds=run.timeline.data_seconds,
            **_own_share(run)._asdict(),
            timed_steps=timed.steps,
            starved_seconds=None if timed.starved_ratio is None else timed.starved_seconds,
            optimizer_seconds=optimizer.seconds if optimizer else None,
            optimizer_parameters=optimizer.parameters if optimizer else None,
            utilization_ratio=health.utilization_ratio,
            clock_ratio=health.clock_ratio,
            throttle_reasons=health.throttle_reasons or (),
        )


def job_share(run: Run) -> Share:
    """The counts of all ranks, since this process began."""
    return Share._make(map(add_known, _own_share(run), run.peers.others))


def _own_share(run: Run) -> Share:
    if not run.settings.distinct_data:
        return Share()
    steps = run.steps
    return Share(
        steps.samples.total,
        steps.tokens.total,
        steps.per_second(steps.samples),
        steps.per_second(steps.tokens),
    )


def _eta(run: Run, now: float, step: int, planned_steps: int | None) -> Eta | None:
    if planned_steps is None or run.control.stop_reason == "data_exhausted":
        return None
    if run.position.plan_met:
        return Eta(0.0, 0.0, 0.0)
    save, evaluate = run.schedule.save, run.schedule.evaluate
    return run.forecast.estimate(
        step=step,
        total_steps=planned_steps,
        steps_per_epoch=run.position.steps_per_epoch(),
        save_every=save.resolved(),
        eval_every=evaluate.resolved(),
        save_due_in=save.due_in(now),
        eval_due_in=evaluate.due_in(now),
    )


def _finishes_in_time(run: Run, now: float, eta: Eta | None) -> bool | None:
    deadline, saves = run.schedule.deadline, run.control.saves
    if deadline is None or eta is None:
        return None
    if run.position.plan_met:
        return True
    return now + eta.high_seconds - (saves.blocked_seconds or 0.0) <= deadline.last_save_at(saves)


def _mfu(run: Run, job: Share) -> float | None:
    for flops, per_second in (
        (run.settings.flops_per_token, job.tokens_per_second),
        (run.settings.flops_per_sample, job.samples_per_second),
    ):
        if flops and per_second is not None and run.peak_flops:
            return flops * per_second / run.peers.size / run.peak_flops
    return None
