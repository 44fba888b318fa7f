"""What happens between two steps: log, evaluate, save and stop, in that order."""

import logging
import math
from collections.abc import Callable
from contextlib import suppress

from trainmon.core.intervals import parse_every
from trainmon.core.status import Status, StopReason
from trainmon.core.wishes import URGENT, Due, Wish, Wishes, save_trigger, stop_reason
from trainmon.loop.evaluator import Evaluator
from trainmon.loop.run import Run
from trainmon.loop.saver import Saver
from trainmon.loop.snapshot import snapshot
from trainmon.loop.triggers import Triggers
from trainmon.runtime import cuda
from trainmon.runtime.distributed.peers import Peers, RanksLostError, world_size

logger = logging.getLogger("trainmon")

NOTHING_DUE = Due()
IGNORED_SIGNAL_SECONDS = 10.0


class Conductor:
    def __init__(
        self,
        run: Run,
        *,
        save: Callable[[int], object] | None,
        evaluate: Callable[[int], object] | None,
        log: Callable[[Status], object] | None,
    ) -> None:
        self._run, self._log = run, log
        self.saver = Saver(run, save)
        self.triggers = Triggers(run, self.saver)
        self.evaluator = Evaluator(run, evaluate, lambda: bool(self.triggers.urgent()))
        self.default_log: Callable[[Status], None] | None = None
        self.host_wishes: Wishes = frozenset()  # what a framework wants done at this step
        self.holds_back = False  # the framework has taken a later step, which is counted next
        self._logged_step: int | None = None
        self._log_offered = False
        self._epoch_evaluation_offered = False
        self._ends_with_save = True
        self._signal_answered_at = math.inf
        run.ranks = Peers(self.triggers.wishes)

    @property
    def due(self) -> Due:
        stop = self._run.stop_reason is not None
        due = self.saver.offered, self.evaluator.offered, self._log_offered, stop
        return Due(*due) if any(due) else NOTHING_DUE

    def before_step(self) -> None:
        """For a step that finds the loop in a pause."""
        run = self._run
        run.check_live("step()")
        if run.timeline.pause != "other":
            raise RuntimeError(
                "step() counts a training step, so it can't come inside an evaluation or a save. "
                "For scalars there, use record()"
            )
        run.position.pass_ended = False  # a last step on the batches left over from accumulation
        with run.lock:
            run.timeline.end_pause_as_work(run.clock())

    def after_step(self, now: float) -> Due:
        run, triggers = self._run, self.triggers
        run.alarm.rung = False
        self._keep_house()
        missed = self._withdraw_offers()
        if run.ranks.size == 1:  # alone, a timer is answered at the step that notices it
            if "schedule" in run.requests.intents():
                self._change_schedule()
            triggers.read_timers(now)
        agreed = run.ranks.agreed(now)
        if "schedule" in agreed:
            self._change_schedule()
        if "check_save" in agreed:
            self.saver.check()
        self._act(agreed | missed | triggers.by_step())

        now, due = run.clock(), self.due
        triggers.read_timers(now)
        triggers.set_alarm(now)
        if run.ranks.carried_out(now) or due or run.scalars.downloading:
            run.alarm.ring()
        return due

    def preview_epoch_end(self) -> None:
        """Shows the loop its own part early, since it looks at `rec.due` inside its body."""
        position = self._run.position
        wishes = self.triggers.by_epoch(position.epoch + 1)
        if "log" in wishes and self._log is None:
            self._write_log()
        if "evaluate" in wishes and not self.evaluator.has_callback:
            self._evaluate(wishes)
        is_last = position.epoch + 1 == position.total_epochs
        if ("save:epoch" in wishes or is_last) and not self.saver.has_callback:
            self.saver.save("epoch" if "save:epoch" in wishes else "final")

    def end_epoch(self, *, after_body: bool = False) -> None:
        """`after_body` says that the loop has nothing left to do for this epoch."""
        run = self._run
        with run.lock:
            run.position.finish_epoch()
        wishes = self.triggers.by_epoch(run.position.epoch)
        if run.position.plan_met:
            wishes.add("stop:completed")
        # A loop that saves by itself may not look at `rec.due` again, so its next step stops it.
        may_hurry = self.saver.has_callback
        if after_body and may_hurry:
            wishes |= self.triggers.prompt_anywhere()
        self._act(wishes, may_hurry=may_hurry)
        self.triggers.read_timers(run.clock())
        self._epoch_evaluation_offered = "evaluate" in wishes
        run.alarm.ring()

    def stop(self, wish: Wish) -> None:
        """Ends the run here, for a reason that every rank has."""
        self._act({wish})

    def stop_if_complete(self) -> None:
        """For a run that had met its plan before it resumed."""
        run = self._run
        if run.stop_reason is None and run.position.plan_met and self.triggers.completes_plan:
            self.stop("stop:completed")

    def finish(self) -> None:
        """The orderly end of the `with`."""
        run = self._run
        if run.stop_reason is None:
            self.stop("stop:completed")
        elif self._ends_with_save:  # the loop may have taken more steps
            self.saver.save("final", last=True)
        self.saver.wait()
        self.saver.withdraw_offer()
        run.requests.finish(run.requests.start("stop:requested", run.position.step))

    def abandon(self, error: BaseException) -> None:
        """The end of the `with` by an exception, which saves nothing and meets no other rank."""
        run = self._run
        if isinstance(error, SystemExit) and run.stop_reason:  # as in sys.exit(rec.exit_code)
            self.saver.wait()
        elif isinstance(error, SystemExit) and not error.code:
            run.stop_reason = "completed"
        else:
            run.stop_reason, run.error = "error", f"{type(error).__name__}: {error}"
        if not isinstance(error, KeyboardInterrupt):
            self.saver.wait_after_error()
        if run.device is None:  # a GPU may be what hangs
            with suppress(Exception):
                run.read_tensors(wait=True)

    def _act(self, wishes: Wishes, *, may_hurry: bool = True) -> None:
        wishes = wishes | self.host_wishes
        if self.holds_back:
            self.host_wishes = wishes
            return
        if "log" in wishes:
            self._write_log()
        if "evaluate" in wishes:
            meanwhile = self._evaluate(wishes)
            wishes = wishes | meanwhile if may_hurry else wishes
        if reason := stop_reason(wishes):
            self._stop(reason, wishes)
        elif trigger := save_trigger(wishes) or self.saver.postponed:
            may_hurry &= not (self.saver.busy or self._run.stop_reason)
            self.saver.save(trigger)
            self.triggers.warn_if_grace_is_short()
            if may_hurry:
                self._stop_rather_than_save_again()

    def _stop_rather_than_save_again(self) -> None:
        """A signal may have come during this save, or it may use up the time."""
        left_to_the_loop = self._run.saves.blocked_seconds if self.saver.offered else None
        urgent, too_long = self.triggers.urgent_anywhere(left_to_the_loop or 0.0)
        wishes: Wishes = {*urgent, "stop:time_limit"} if too_long else urgent
        if reason := stop_reason(wishes):
            self._stop(reason, wishes)

    def _stop(self, reason: StopReason, wishes: Wishes) -> None:
        run = self._run
        self.triggers.answer(wishes)
        if run.stop_reason is None:
            run.stop_reason = reason
            cause = run.signals.received.name if reason == "signal" and run.signals.received else ""
            run.note("stop", f"Stopping: {cause or reason.replace('_', ' ')}")
        run.switch("other")
        run.read_tensors(wait=True)
        with suppress(RanksLostError):  # the save will say so
            run.ranks.add_up(run.position.step, last=True)
        stops = run.requests.start("stop:requested", run.position.step)
        if reason == "requested":
            self._ends_with_save = not wishes.isdisjoint({"save:final", "save:request"})
        if self._ends_with_save:
            self.saver.save(save_trigger(wishes) or "final", last=True, stops=stops)
        else:
            run.requests.finish(stops)
        if "stop:signal" in wishes:
            self._signal_answered_at = min(self._signal_answered_at, run.clock())

    def _evaluate(self, wishes: Wishes) -> Wishes:
        """Returns the reasons to save or stop that came up meanwhile."""
        run, evaluator = self._run, self.evaluator
        if evaluator.evaluated_step == run.position.step:
            return frozenset()
        # Meeting the other ranks is worth the wait: an evaluation could outlast a grace period.
        urgent, too_long = self.triggers.urgent_anywhere(run.last_evaluation_seconds or 0.0)
        if urgent or wishes & URGENT:
            evaluator.skip("skipped, as the run is saving and stopping")
        elif too_long:
            run.warn("skipping evaluations that would not fit before the deadline", once="no time")
            evaluator.skip("skipped, as it would not fit before the deadline")
        else:
            evaluator.evaluate()
            if evaluator.has_callback:
                return self.triggers.prompt_anywhere()
        return urgent

    def _write_log(self) -> None:
        run = self._run
        if self._logged_step == run.position.step:
            return
        self._logged_step, self._log_offered = run.position.step, self._log is None
        if log := self._log or self.default_log:
            with run.pausing("other"):
                # The default line makes do with the values that have left the GPU.
                run.read_tensors(wait=self._log is not None or run.device is None)
                log(snapshot(run))
        run.schedule.log.restarted = run.clock()

    def _change_schedule(self) -> None:
        run = self._run
        requests = run.requests.start("schedule", run.position.step)
        changes = run.requests.parameters(requests)
        for setting, text in run.ranks.share(changes).items():
            run.schedule.by_setting[setting].every = parse_every(text, allow_auto=True)
            run.note("schedule", f"Set {setting} to {text}")
            logger.info("%s is now %s", setting, text)
        run.requests.finish(requests)

    def _withdraw_offers(self) -> Wishes:
        """What the loop left undone lapses. An epoch's end is easy to miss, so it comes again."""
        again = self._epoch_evaluation_offered and self.evaluator.offered
        self._log_offered = self._epoch_evaluation_offered = False
        self.evaluator.withdraw_offer(warn=not again)
        self.saver.withdraw_offer()
        return {"evaluate"} if again else frozenset()

    def _keep_house(self) -> None:
        run = self._run
        run.timeline.undecided = False
        if run.lock.acquire(blocking=False):  # a reader that holds it folds the steps itself
            try:
                run.fold()
            finally:
                run.lock.release()
        run.read_tensors(wait=False)
        if run.device is None and (device := cuda.current_device()) is not None:
            run.peak_flops = run.peak_flops or cuda.peak_flops(cuda.device_name(device))
            run.device = device
        if run.steps_here == 1 and run.settings.distributed and world_size() > run.ranks.size:
            raise RuntimeError("call init_process_group() before entering the Recorder's `with`")
        if run.stop_reason:
            self._object_to_ignored_stop()
        self.triggers.warn_if_grace_is_short()

    def _object_to_ignored_stop(self) -> None:
        run = self._run
        advice = (
            f"training goes on after a stop ({run.stop_reason}): leave the loop with "
            "`if rec.due.stop: break`, or draw batches from rec.batches()"
        )
        # Without trainmon the signal would have ended the process, so it must not be lost.
        if run.clock() > self._signal_answered_at + IGNORED_SIGNAL_SECONDS:
            raise RuntimeError(advice)
        run.warn(advice, once="ignored stop")
