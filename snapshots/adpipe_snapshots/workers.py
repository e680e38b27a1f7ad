"""Where chunks are scanned: in local processes, or on a Dask cluster."""

import concurrent.futures
import gc
import logging
import multiprocessing
import os
import signal
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from logging.handlers import QueueHandler
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from types import SimpleNamespace
from typing import Any

from adpipe.plugin import AdpipeError, needs_extra
from adpipe.runtime import BaselineSettings, die_with_parent
from adpipe_snapshots.chunk import Order, take_turn
from adpipe_snapshots.records import Task

_MOST_BY_DEFAULT = 4
_POLL_INTERVAL = 0.1
_CONNECT_TIMEOUT = 20

log = logging.getLogger(__name__)


class Worker(ABC):
    """Takes one turn at a time, for one thread."""

    def run(self, order: Order, task: Task, timeout: float, stop: threading.Event) -> Task:
        deadline = time.monotonic() + timeout
        try:
            wait = self._start(order, task)
            while (outcome := wait()) is None:
                if stop.is_set() or time.monotonic() > deadline:
                    raise AdpipeError(
                        f"A chunk of {task.table} made no progress in {timeout:g} s.",
                        "Look for a slow handler, source or store, or raise `chunk_timeout`.",
                    )
        except BaseException:
            self.close()
            raise
        if isinstance(outcome, AdpipeError):
            raise outcome
        return outcome

    @abstractmethod
    def _start(self, order: Order, task: Task) -> Callable[[], Task | AdpipeError | None]:
        """Begin a turn. The function returned waits a moment for its outcome."""

    @abstractmethod
    def close(self) -> None:
        """Give up on the turn, if there is one. The worker can be used again."""


class _Local(Worker):
    _child: tuple[BaseProcess, Connection] | None = None

    def _start(self, order: Order, task: Task) -> Callable[[], Task | AdpipeError | None]:
        if self._child is None or not self._child[0].is_alive():
            self.close()
            context = multiprocessing.get_context("spawn")  # this process has threads
            ours, theirs = context.Pipe()
            with theirs:
                level = logging.getLogger().level
                started = context.Process(target=_serve, args=(theirs, os.getpid(), level))
                started.start()
            self._child = started, ours
        process, pipe = self._child
        unsent = [(order, task)]

        def wait() -> Task | AdpipeError | None:
            try:
                if unsent:
                    pipe.send(unsent.pop())
                outcome: Task | AdpipeError | logging.LogRecord | None
                outcome = pipe.recv() if pipe.poll(_POLL_INTERVAL) else None
            except (EOFError, OSError):
                process.join(1)
                raise AdpipeError(
                    f"The worker that scanned {task.table} ended with status {process.exitcode}."
                ) from None
            if not isinstance(outcome, logging.LogRecord):
                return outcome
            if (logger := logging.getLogger(outcome.name)).isEnabledFor(outcome.levelno):
                logger.handle(outcome)
            return None

        return wait

    def close(self) -> None:
        if self._child:
            (process, pipe), self._child = self._child, None
            process.kill()
            process.join()
            pipe.close()


def _serve(pipe: Connection, parent: int, log_level: int) -> None:
    die_with_parent(parent)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent hears it too, and ends this
    os.dup2(2, 1)  # what a handler prints must not mix with the command's JSON
    sending = threading.Lock()

    def send(item: object) -> None:
        with sending:
            pipe.send(item)

    # The parent writes the log, in its format and without its secrets.
    queue: Any = SimpleNamespace(put_nowait=send)
    logging.root.handlers = [QueueHandler(queue)]
    logging.root.setLevel(log_level)
    gc.freeze()
    gc.set_threshold(100_000, 20, 20)  # rows make no cycles, and looking for them costs a tenth
    while True:
        send(take_turn(*pipe.recv()))


class _Remote(Worker):
    _future: "concurrent.futures.Future[Task | AdpipeError] | None" = None

    def __init__(self, executor: Any) -> None:
        self._executor = executor

    def _start(self, order: Order, task: Task) -> Callable[[], Task | AdpipeError | None]:
        with _blaming_dask(task):
            self._future = future = self._executor.submit(_Turn(order, task))

        def wait() -> Task | AdpipeError | None:
            if not concurrent.futures.wait([future], _POLL_INTERVAL).done and not future.done():
                return None
            with _blaming_dask(task):
                outcome: Task | AdpipeError = future.result()
            return outcome

        return wait

    def close(self) -> None:
        if self._future:
            self._future.cancel()


@contextmanager
def _blaming_dask(task: Task) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Dask's errors share no base class
        raise AdpipeError(
            f"The Dask cluster failed to scan {task.table}: {error!r}",
            "See that it is up, and that every worker has the same Python, adpipe and handlers as"
            " this machine.",
        ) from None


class _Turn:
    """Opaque to Dask, which would take the tuples and dicts in plain arguments apart."""

    def __init__(self, order: Order, task: Task) -> None:
        self._arguments = order, task

    def __call__(self) -> Task | AdpipeError:
        return take_turn(*self._arguments)


@contextmanager
def hire(settings: BaselineSettings) -> Iterator[list[Worker]]:
    if settings.dask is None:
        count = settings.workers or min(_MOST_BY_DEFAULT, os.cpu_count() or 1)
        yield [_Local() for _ in range(count)]
        return
    with needs_extra("dask"):
        import distributed

    connect: Any = distributed.Client
    try:
        client = connect(settings.dask, timeout=_CONNECT_TIMEOUT, set_as_default=False)
    except (OSError, ValueError, TypeError) as error:
        raise AdpipeError(
            f"Cannot reach the Dask scheduler at {settings.dask}: {error}",
            "Start it, or remove `dask` from `baseline` to scan on this machine.",
        ) from None
    with client:
        if not (threads := sum(client.nthreads().values())):
            log.warning("The Dask cluster has no workers yet, so chunks wait for one.")
        count = settings.workers or max(1, threads)
        executor = client.get_executor(pure=False)
        yield [_Remote(executor) for _ in range(count)]
