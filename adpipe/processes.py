"""Signals, and the tie between a child process and its parent."""

import _thread
import ctypes
import os
import signal
import sys
import threading
import time
from collections.abc import Callable

_PR_SET_PDEATHSIG = 1


def on_signal(numbers: list[signal.Signals], action: Callable[[], object]) -> None:
    """Run `action` on its own thread: a handler could interrupt the holder of a lock it needs."""
    for number in numbers:
        signal.signal(number, lambda *_: _thread.start_new_thread(action, ()))


def die_with_parent(parent: int) -> None:
    """End this process when `parent` does. On Linux: when the thread that started it does."""
    if sys.platform == "linux":
        # The kernel's signal also reaches a process that is stopped, or stuck in C.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(1)
        os._exit(1)

    threading.Thread(target=watch, name="parent", daemon=True).start()
