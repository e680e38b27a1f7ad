"""Keeps one pipeline's child running."""

import logging
import signal
import time
from collections.abc import Callable
from typing import Any

from adpipe.config import PipelineConfig
from adpipe.retry import backoff
from adpipe.supervisor.child import Child

# A child that ran this long did not crash from the cause of the crash before.
_SETTLED_AFTER = 30.0
_MOST_CRASHES_UNTIL_IDLE = 5
_TIME_TO_START = 60.0

log = logging.getLogger(__name__)


class Keeper:
    def __init__(
        self, pipeline: PipelineConfig, spawn: Callable[[], Child], gives_up: bool
    ) -> None:
        self.pipeline = pipeline
        #: Set once the pipeline has ended for good: it is done, or needs a person.
        self.exit_status: int | None = None
        self._spawn = spawn
        self._gives_up = gives_up
        self._child: Child | None = None
        self._last_report: dict[str, Any] = {"state": "starting"}
        self._restarts = 0
        self._crashes = 0
        self._start_at = 0.0
        self._stopping = False

    def report(self) -> dict[str, Any]:
        """The child's report, corrected by what only the supervisor can know."""
        child, now = self._child, time.time()
        report = {"troubles": {}, "counts": [], **self._last_report}
        silence = time.monotonic() - child.heard_at if child else 0
        if child and child.report:
            report |= child.report
        if child and child.report and silence > 2:
            report["troubles"] = report["troubles"] | {"process": f"No report for {silence:.0f} s."}
        if (not child or not child.report or silence > 2) and report.get("caught_up_at"):
            report["lag"] = max(0, now - report["caught_up_at"])
        return report | {"pid": child and child.pid, "restarts": self._restarts}

    def tend(self) -> None:
        child = self._child
        if child is None:
            if self._stopping:
                self.exit_status = self.exit_status or 0
            elif self.exit_status is None and time.monotonic() >= self._start_at:
                self._child = self._spawn()
        elif (status := child.poll()) is not None:
            self._child = None
            self._ended(child, status)
        elif not child.is_ending and self._is_frozen(child):
            log.error("Pipeline %s has gone silent, and is killed.", self.pipeline.name)
            child.end(signal.SIGUSR1, grace=0.5)  # on which it prints its stacks, if it can

    def stop(self) -> None:
        self._stopping = True
        if self._child:
            self._child.end(signal.SIGTERM, grace=self.pipeline.drain_timeout + 10)

    def _is_frozen(self, child: Child) -> bool:
        limit = max(5.0, self.pipeline.lease) if child.report else _TIME_TO_START
        return time.monotonic() - child.heard_at > limit

    def _ended(self, child: Child, status: int) -> None:
        name = self.pipeline.name
        self._last_report |= child.report
        if child.report.get("final") or self._stopping:
            self.exit_status = status if child.report.get("final") else 0
            if self.exit_status:
                log.error("Pipeline %s has stopped, and stays down until it is mended.", name)
            return
        if time.monotonic() - child.started_at > _SETTLED_AFTER:
            self._crashes = 0
        self._crashes += 1
        how = f"signal {-status}" if status < 0 else f"status {status}"
        if self._gives_up and self._crashes >= _MOST_CRASHES_UNTIL_IDLE:
            log.error("Pipeline %s ended with %s, %d times in a row.", name, how, self._crashes)
            self.exit_status = 1
            return
        wait = backoff(self._crashes)
        log.warning("Pipeline %s ended with %s; restarting it in %.1f s.", name, how, wait)
        trouble = {"process": f"It ended with {how}."}
        self._last_report |= {"state": "starting", "stage": None, "troubles": trouble, "counts": []}
        self._restarts += 1
        self._start_at = time.monotonic() + wait
