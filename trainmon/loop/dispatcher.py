"""Carries out `Control`'s actions on the training thread, and reports how they turned out."""

from collections.abc import Sequence
from contextlib import suppress

from trainmon.core import actions
from trainmon.core.control import Boundary
from trainmon.core.intents import URGENT, Intents
from trainmon.core.intervals import format_duration
from trainmon.core.status import exit_code
from trainmon.loop.evaluator import Evaluator
from trainmon.loop.extensions import Extension, Stateful
from trainmon.loop.run import Run
from trainmon.loop.saver import Saver
from trainmon.runtime.distributed.peers import RanksLostError
from trainmon.runtime.grace import grace_in_force

# A step leaves the fast path this often where there are tensors to read, or a deadline that
# depends on the pace.
QUICK_TICK_SECONDS = 0.5


class Dispatcher:
    def __init__(
        self, run: Run, saver: Saver, evaluator: Evaluator, extensions: Sequence[Extension]
    ) -> None:
        self._run, self.saver, self.evaluator, self.extensions = run, saver, evaluator, extensions

    def cross(self, boundary: Boundary, intents: Intents = frozenset()) -> None:
        """Every rank comes here at the same point of its loop, with the same intents."""
        run = self._run
        run.fold()
        to_do = run.control.on(boundary, intents, run.clock())
        while True:
            with run.controlling():
                action = next(to_do, None)
            if action is None:
                break
            self._carry_out(action)
        run.control.read_timers(run.clock())

    def after_step(self, boundary: Boundary, intents: Intents, now: float) -> None:
        run, alarm = self._run, self._run.alarm
        run.fold()
        if run.peers.size == 1:  # alone, a timer is answered at the step that notices it
            run.control.read_timers(now)
        self.cross(boundary, run.peers.agreed(now) | intents)
        _warn_if_grace_is_short(run)

        alarm.rung = False  # first, so that what is asked from here on rings it again
        now, (at, step) = run.clock(), run.control.next_alarm()
        is_quick = run.scalars.sees_tensors or run.schedule.deadline
        alarm.time = min(at, now + (QUICK_TICK_SECONDS if is_quick else run.tick_seconds))
        alarm.step = min(step, run.position.step + (1 if run.is_profiled else run.tick_steps))
        if run.peers.carried_out(now):
            alarm.ring()

    def judge(self) -> None:
        """For a save that the loop begins by itself, so that `Control` can't ask for it."""
        self._carry_out(actions.RunExtensions({"judge"}))

    def abandon(self, error: BaseException) -> None:
        """The end of the `with` by an exception, which starts no save and meets no other rank."""
        run, reason = self._run, self._run.control.reason_on_leaving()
        if isinstance(error, SystemExit) and run.control.stop_reason:  # sys.exit(rec.exit_code)
            self.saver.finish()
        elif isinstance(error, SystemExit) and error.code in (None, 0, exit_code(reason)):
            run.control.abort("left")
        elif not (isinstance(error, KeyboardInterrupt) and _has_saved_for_interrupt(run)):
            run.control.abort("error", run.cause_of(error))
        if not isinstance(error, KeyboardInterrupt):
            self.saver.wait_after_error()
        if run.device is None:  # a GPU may be what hangs
            run.read_tensors(wait=True)

    def release(self) -> None:
        """Lets go of the user's callbacks, which hold the model and often the recorder."""
        self.saver.callback = self.evaluator.callback = self.evaluator.listener = None
        self.extensions = [e for e in self.extensions if isinstance(e, Stateful)]

    def _carry_out(self, action: actions.Action) -> None:
        run, peers = self._run, self._run.peers
        match action:
            case actions.Meet():
                own = run.control.wanted_at(action, run.clock())
                own |= peers.upcoming() & URGENT & action.among
                agreed = peers.union(f"act at step {run.position.step}", own)
                with run.controlling() as control:
                    control.hear(agreed)
            case actions.Reschedule(requests):
                changes = peers.share(run.requests.parameters(requests))
                with run.controlling() as control:
                    control.record_schedule(requests, changes)
            case actions.RunExtensions(intents):
                raised = {own for extend in self.extensions for own in extend(run, intents) or ()}
                with run.controlling() as control:
                    control.record_extensions(raised, run.clock())
            case actions.Evaluate(optional, is_last_chance):
                self.evaluator.evaluate(optional=optional, is_last_chance=is_last_chance)
            case actions.Save():
                self.saver.save()
            case actions.SettleSave(wait):
                self.saver.settle(wait=wait)
            case actions.EndTraining():
                run.switch("other")
                run.read_tensors(wait=True)
                with suppress(RanksLostError):  # the save will say so
                    peers.add_up(run.position.step, last=True)
            case actions.Raise(error):
                raise error


def _has_saved_for_interrupt(run: Run) -> bool:
    return run.signals.is_interrupted and run.control.saves.step == run.position.step


def _warn_if_grace_is_short(run: Run) -> None:
    grace, remedy = grace_in_force(run.settings.grace_period, run.job)
    step, save = run.steps.recent_longest_seconds or 0.0, run.control.saves.longest_seconds or 0.0
    if step + save > grace and run.signals.active and not run.control.stop_reason:
        measured = f" ({format_duration(save)})" if save else ""
        run.warn(
            f"a step ({format_duration(step)}) and a save{measured} do not fit in the "
            f"{format_duration(grace)} grace period between SIGTERM and SIGKILL, so a "
            f"preemption would lose the work since the last checkpoint. {remedy}",
            "grace",
        )
