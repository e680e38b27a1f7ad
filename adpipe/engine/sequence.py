"""The numbers behind `seq`.

A number reaches a sink only after it is reserved in the state database, and each run starts above
both the last reservation and the clock. So `seq` grows across crashes, takeovers and lost state.
"""

import itertools
import threading
import time
from typing import Self

from adpipe.state import PipelineState
from adpipe.state.lease import Lease

# A tenth of a second on the clock, so even a crash loop does not run ahead of it.
_BLOCK = 100_000


class Sequence:
    def __init__(self, state: PipelineState, lease: Lease, reserved: int) -> None:
        self._count = itertools.count()  # shared by threads: `next` on it is atomic
        self.skip_past(reserved)
        self._state = state
        self._lease = lease
        self._reserved = reserved
        self._lock = threading.Lock()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> int:
        return next(self._count)

    def skip_past(self, floor: int) -> None:
        """Go on above `floor` and the clock. No other thread may be taking numbers."""
        self._count = itertools.count(max(next(self), floor + 1, time.time_ns() // 1000))

    def reserve(self, seq: int) -> int:
        """Make `seq` safe to use."""
        if seq > self._reserved:
            with self._lock:
                if seq > self._reserved:
                    with self._lease.writing() as connection:
                        self._state.update(connection, reserved_seq=seq + _BLOCK)
                    self._reserved = seq + _BLOCK
        return seq
