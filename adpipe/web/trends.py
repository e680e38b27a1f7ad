"""The last half hour of lag and throughput, for the status page's plots."""

import threading
import time
from collections import defaultdict, deque

from adpipe.web.overview import Reports

_INTERVAL = 2.0
_SAMPLES = 900

#: The time, the lag in seconds, and the events delivered so far.
Sample = tuple[float, float | None, int]


class Trends:
    def __init__(self, reports: Reports) -> None:
        self._reports = reports
        self._samples: dict[str, deque[Sample]] = defaultdict(lambda: deque(maxlen=_SAMPLES))
        self._lock = threading.Lock()
        self._closing = threading.Event()
        threading.Thread(target=self._run, name="trends", daemon=True).start()

    def samples(self) -> dict[str, list[Sample]]:
        with self._lock:
            return {name: list(samples) for name, samples in self._samples.items()}

    def close(self) -> None:
        self._closing.set()

    def _run(self) -> None:
        while not self._closing.wait(_INTERVAL):
            with self._lock:
                for name, report in self._reports().items():
                    lag = report["lag"] and round(report["lag"], 3)
                    self._samples[name].append((round(time.time(), 2), lag, report["events"]))
