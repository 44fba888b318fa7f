"""Presses Ctrl-C at each moment of entering a recorder in turn, and prints what went wrong.

Python acts on a signal as a function begins or a built-in returns, so those are the moments.
"""

import itertools
import json
import logging
import multiprocessing.process
import signal
import sys
import threading

import psutil

from trainmon import Recorder


def process_state():
    logger = logging.getLogger("trainmon")
    return {
        "threads": threading.enumerate(),
        "descriptors": psutil.Process().num_fds(),
        "signal handlers": [signal.getsignal(number) for number in signal.Signals],
        "logging": (logger.level, logger.handlers[:], logger.filters[:]),
        "hook": multiprocessing.process.BaseProcess.start,
    }


def enter(rec, moment):
    """Returns the error that came of Ctrl-C and where it was pressed, or None past the last."""
    moments, pressed = itertools.count(), []

    def press_ctrl_c(frame, event, argument):
        is_ours = frame.f_globals["__name__"].startswith(("trainmon", "contextlib"))
        if is_ours and event in ("call", "c_return") and next(moments) == moment:
            pressed.append(f"{frame.f_code.co_filename}:{frame.f_lineno}")
            signal.raise_signal(signal.SIGINT)

    try:
        sys.setprofile(press_ctrl_c)
        with rec:
            sys.setprofile(None)
    except BaseException as error:
        sys.setprofile(None)
        return error, pressed[0]
    return (None, pressed[0]) if pressed else None


def main(stride, settings):
    with Recorder(**settings):  # imports what it needs
        pass
    faults = []
    for moment in itertools.count(0, stride):
        before = process_state()
        if not (outcome := enter(Recorder(**settings), moment)):
            break
        error, place = outcome  # the error keeps its frames alive, as a notebook's last one does
        if not isinstance(error, KeyboardInterrupt):
            faults.append(f"{place}: {error!r}")
        faults += [
            f"{place}: {name}" for name, now in process_state().items() if now != before[name]
        ]
    print(json.dumps({"moments": moment, "faults": faults}))


if __name__ == "__main__":
    main(int(sys.argv[1]), json.loads(sys.argv[2]))
