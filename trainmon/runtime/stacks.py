"""Where each thread of this process is."""

import sys
import threading
import traceback


def format_stacks() -> str:
    """The Python stack of every thread, under its name. The main thread comes first."""
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    main = threading.main_thread().ident
    frames = sorted(sys._current_frames().items(), key=lambda item: item[0] != main)
    return "\n".join(
        f"Thread {names.get(ident, ident)} (most recent call last):\n"
        + "".join(traceback.format_stack(frame))
        for ident, frame in frames
    )
