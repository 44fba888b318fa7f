"""The output that tells a run's owner of its end and of its findings."""

import time
from collections.abc import Callable, Sequence

from trainmon.core.events import Ended, RunEvent, Stamped
from trainmon.core.status import Status
from trainmon.notifying.news import News
from trainmon.notifying.sender import Sender
from trainmon.runtime.inputs import variable

_LOOK_SECONDS = 2.0
_HANDOVER_SECONDS = 1.0  # to the sending process, which outlives an abort


class Notifier:
    def __init__(self, urls: Sequence[str], will_requeue: Callable[[], bool]) -> None:
        self.name = "notifying"
        self.heartbeat_seconds: float | None = _LOOK_SECONDS
        self._sender = Sender(urls)
        self._news = News(lambda status: will_requeue() or _is_pod_replaced(status))

    def patience_seconds(self, event: RunEvent) -> float:
        return _HANDOVER_SECONDS if isinstance(event, Ended) else 0.0

    def write(self, events: Sequence[Stamped], status: Status) -> None:
        for message in self._news.messages(events, status, time.monotonic()):
            self._sender.send(message)
        self._sender.start()

    def close(self) -> None:
        self._sender.close()


def _is_pod_replaced(status: Status) -> bool:
    """Kubernetes signals a pod that it preempts or evicts, and the pod's Job starts another."""
    is_pod = variable("KUBERNETES_SERVICE_HOST") is not None and status.job_id is None
    return is_pod and status.stop_reason == "signal"
