"""What is known of one run at one moment: a row of the table of runs."""

from dataclasses import asdict, dataclass, replace
from typing import Any

from trainmon.core.status import Checkpoint, Status
from trainmon.runtime.directory.layout import RunState, name_hash
from trainmon.runtime.history.attempts import RunHistory
from trainmon.runtime.terminal import text


@dataclass(frozen=True)
class Observation:
    state: RunState
    status: Status
    process_id: str | None  # unknown at an address alone
    url: str | None = None  # only while it is live
    history: RunHistory | None = None
    is_frozen: bool = False  # its process exists, but has stopped writing its status

    @property
    def key(self) -> str:
        if self.history:
            return self.history.key
        return key_without_history(self.status.run_id, self.status.name)

    @property
    def condition(self) -> str:
        """How it is doing or how it ended, in a word or three."""
        status = self.status
        if self.state == "ended":
            return text.verdict(status)
        if self.state != "live":
            return self.state
        if self.is_frozen:
            return "silent"
        activity = "stopping" if status.stop_reason else "training"
        return text.alarm(status) or text.ACTIVITIES.get(status.phase, activity)

    @property
    def health(self) -> str:
        """Its condition, and the findings that this leaves unsaid."""
        return text.join(self.condition, *text.further_findings(self.status, self.condition))

    @property
    def ending(self) -> str | None:
        if self.state == "ended":
            return text.ending(self.status)
        return "was killed" if self.state == "killed" else None

    @property
    def finish_timestamp_seconds(self) -> float | None:
        """Only a run that is seen to be on its way promises one."""
        status = self.status
        is_held_up = self.state != "live" or self.is_frozen or status.stalled or status.stop_reason
        if is_held_up or status.eta_seconds is None:
            return None
        return status.timestamp_seconds + status.eta_seconds

    def checkpoint(self) -> Checkpoint | None:
        """The one to go on from. A resumed process may not know its path, but the history does."""
        last = text.to_go_on_from(self.status)
        if (last and last.path) or self.history is None:
            return last
        if last is None:
            may_have_one = len(self.history.attempts) > 1 and not text.divergence(self.status)
            return self._last_saved() if may_have_one else None
        for event in reversed(self.history.events()):
            is_of_it = event["kind"] in ("save", "resume") and event["step"] == last.step
            if is_of_it and isinstance(path := event.get("path"), str):
                return replace(last, path=path)
        return last

    def _last_saved(self) -> Checkpoint | None:
        """By an earlier process, for one that failed while it resumed."""
        for event in reversed(self.events()):
            if event["kind"] == "save":
                return Checkpoint(event["step"], event.get("path"), event["timestamp_seconds"])
        return None

    def events(self) -> list[dict[str, Any]]:
        """Oldest first. Without a history, only the latest few are known."""
        recorded = self.history.events() if self.history else None
        return recorded or [asdict(event) for event in self.status.events]

    def to_json(self) -> dict[str, Any]:
        checkpoint = self.checkpoint()
        return {
            "state": self.state,
            "url": self.url,
            **self.status.to_json(),
            "key": self.key,
            "condition": self.condition,
            "ending": self.ending,
            "finish_timestamp_seconds": self.finish_timestamp_seconds,
            "checkpoint": checkpoint and asdict(checkpoint),
        }


def key_without_history(run_id: str, name: str) -> str:
    return f"{run_id}-{name_hash(name)[:8]}"
