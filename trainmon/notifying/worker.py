"""The sending process. It reads lines of JSON: the URLs, each message, and then null.

It writes an outcome for each message and receiver, and it ends by itself if its parent dies.
"""

import json
import os
import signal
import sys
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial
from typing import NoReturn

from trainmon.notifying.message import Message
from trainmon.notifying.receivers import deliver, name_of
from trainmon.notifying.sender import GIVE_UP_SECONDS, Outcome
from trainmon.runtime.futures import in_background

_IN_ORDER_SECONDS = 1.0  # after which a message overtakes the one before


class _Receiver:
    def __init__(self, url: str, name: str, outcomes: int) -> None:
        self._url, self._name, self._outcomes = url, name, outcomes
        self.unfinished: list[Future[None]] = []

    def send(self, message: Message) -> None:
        earlier = [sending for sending in self.unfinished if not sending.done()]
        self.unfinished = [*earlier, in_background("notify", partial(self._send, message, earlier))]

    def _send(self, message: Message, earlier: list[Future[None]]) -> None:
        wait(earlier, _IN_ORDER_SECONDS)
        delivery = in_background("deliver", partial(deliver, self._url, message))
        if not wait([delivery], GIVE_UP_SECONDS).done:
            failure: str | None = f"it did not answer within {GIVE_UP_SECONDS:.0f} s"
        elif error := delivery.exception():
            failure = f"Apprise raised {type(error).__name__}"
        else:
            failure = delivery.result()
        with suppress(BrokenPipeError):  # the parent has left
            os.write(self._outcomes, json.dumps(Outcome(self._name, failure)).encode() + b"\n")


def main() -> NoReturn:
    # Slurm may signal every process of a job, and that is just when a message is due.
    for number in (s for s in signal.Signals if s.name in ("SIGTERM", "SIGUSR1", "SIGUSR2")):
        signal.signal(number, signal.SIG_IGN)
    outcomes = os.dup(sys.stdout.fileno())
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # in case a plugin prints
    urls = json.loads(sys.stdin.readline())
    receivers = [
        _Receiver(url, name_of(url) + (f" (URL {number})" if urls[1:] else ""), outcomes)
        for number, url in enumerate(urls, 1)
    ]
    while fields := json.loads(sys.stdin.readline() or "null"):
        for receiver in receivers:
            receiver.send(Message(*fields))
    wait([sending for receiver in receivers for sending in receiver.unfinished])
    os._exit(0)  # without joining any thread of Apprise's that hangs
