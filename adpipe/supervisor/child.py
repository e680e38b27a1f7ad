"""One child process, as the supervisor sees it."""

import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import msgspec

from adpipe.supervisor.orders import Order


class Child:
    def __init__(self, order: Order, on_exit: Callable[[], None]) -> None:
        #: The child's latest report, and when it came.
        self.report: dict[str, Any] = {}
        self.started_at = self.heard_at = time.monotonic()
        self._kill_at: float | None = None
        self._exit_status: int | None = None
        reading, writing = os.pipe()
        try:
            # -P keeps the working folder from shadowing installed packages.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "adpipe.supervisor.worker"],
                stdin=subprocess.PIPE,
                pass_fds=[writing],
            )
        finally:
            os.close(writing)
        self.pid = self._process.pid
        text = msgspec.json.encode(msgspec.structs.replace(order, reports=writing))
        self._listener = threading.Thread(target=self._listen, args=(text, reading), daemon=True)
        self._listener.start()
        threading.Thread(target=self._await_exit, args=(on_exit,), daemon=True).start()

    def poll(self) -> int | None:
        """The exit status, once the child has ended and its last report is in."""
        if self._kill_at is not None and time.monotonic() > self._kill_at:
            self._process.kill()
        return self._exit_status

    def end(self, signal: int, grace: float) -> None:
        """Send `signal`, once; `poll` kills the child if it is still there after `grace` s."""
        if self._kill_at is None:
            self._kill_at = time.monotonic() + grace
            self._process.send_signal(signal)

    @property
    def is_ending(self) -> bool:
        return self._kill_at is not None

    def _listen(self, order: bytes, descriptor: int) -> None:
        assert self._process.stdin
        with suppress(BrokenPipeError), self._process.stdin as pipe:
            pipe.write(order)
        with os.fdopen(descriptor, "rb") as reports:
            for line in reports:
                if line.endswith(b"\n"):
                    self.report = self.report | msgspec.json.decode(line)
                    self.heard_at = time.monotonic()

    def _await_exit(self, on_exit: Callable[[], None]) -> None:
        status = self._process.wait()
        self._listener.join(timeout=2)  # a process that a handler forked may hold the pipe open
        self._exit_status = status
        on_exit()
