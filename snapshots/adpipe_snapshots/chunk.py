"""A worker's job, the same in a local process and on a Dask cluster: scan some of one chunk.

A turn ends early when it has been long, so that progress is stored however large the chunk is.
Every part has a name of its own, so a turn that was given up on cannot harm its successor's.
"""

import hashlib
import itertools
import threading
import time
import traceback
import uuid
from collections import Counter, defaultdict
from collections.abc import Iterable
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

import zstandard
from msgspec.structs import replace

from adpipe import Message, Stop
from adpipe.plugin import AdpipeError, Chunk, Position, Scanner, Table, Unavailable
from adpipe.runtime import Dispatcher, PipelineConfig, Throttle, load_config
from adpipe_snapshots.manifest import Part
from adpipe_snapshots.records import Task, Written, settings_of, shelf_of
from adpipe_snapshots.storage import Storage

# More would not fit the processor's cache, and fewer would spend the gain on queries.
_ROWS_AT_ONCE = 1000
_BUFFER_BYTES = 16 << 20
_LONGEST_TURN = 5.0

_loading = threading.Lock()


class Obsolete(AdpipeError):
    """The baseline's plan no longer fits the source, so it can never be finished."""


class Order(NamedTuple):
    """What all of a baseline's chunks have in common."""

    config_path: Path
    config_text: bytes
    pipeline: str
    baseline: str
    seq: int
    position: Position
    handlers: dict[str, str]
    rows_per_second: float | None

    def __repr__(self) -> str:
        return f"Order({self.baseline})"  # Dask logs it, and the config may hold secrets


def take_turn(order: Order, task: Task) -> Task | AdpipeError:
    """The task, further on; or the failure, in a form that is safe to send and to show."""
    try:
        with _loading:  # a Dask worker has several threads
            pipeline = load_config(order.config_path, order.config_text).pipeline(order.pipeline)
            dispatcher = Dispatcher(pipeline, itertools.repeat(order.seq))
        if dispatcher.versions != order.handlers:
            raise Obsolete(
                f"A worker has the handler versions {dispatcher.versions}, not {order.handlers}.",
                "Give every worker the same handlers, and take the baseline again.",
            )
        with dispatcher:
            return _scan(pipeline, dispatcher, order, task)
    except AdpipeError as error:
        return (Obsolete if isinstance(error, Obsolete) else AdpipeError)(str(error))
    except Stop:
        return AdpipeError(f"A handler raised Stop on a scanned row of {task.table}.")
    except Exception:
        return AdpipeError(traceback.format_exc().rstrip())


def _scan(pipeline: PipelineConfig, dispatcher: Dispatcher, order: Order, task: Task) -> Task:
    dispatcher.reader.horizon = order.position
    scanner, throttle = dispatcher.reader.scanner, Throttle(order.rows_per_second)
    parts = _Parts(shelf_of(pipeline).storage, order.baseline, task.number)
    end_at = time.monotonic() + min(_LONGEST_TURN, settings_of(pipeline).chunk_timeout / 4)
    limit = throttle.limit(_ROWS_AT_ONCE)
    while not task.done:
        before = task.scanned
        task = _advance(task, _read(scanner, task, limit), dispatcher, parts)
        if pause := throttle.delay(task.scanned - before):
            time.sleep(pause)
        if time.monotonic() > end_at:
            break
    parts.flush()
    return replace(task, written=(*task.written, *parts.written))


def _advance(task: Task, chunk: Chunk, dispatcher: Dispatcher, parts: "_Parts") -> Task:
    # `render` would hold all of a chunk's messages, however many each row gives.
    for output in dispatcher.dispatch(dispatcher.scanned(chunk), dead_letters=False):
        parts.add(chunk.table, output.messages)
    scanned = task.scanned + len(chunk.rows)
    return replace(task, after=chunk.after, scanned=scanned, done=chunk.after is None)


def _read(scanner: Scanner, task: Task, limit: int) -> Chunk:
    try:
        chunk = scanner.scan(task.table, limit=limit, after=task.after, until=task.until)
    except Unavailable:
        raise
    except AdpipeError as error:
        # The scanner refuses this range, and so would refuse it on every resume.
        raise Obsolete(error.problem, error.cure) from None
    if chunk.table.key != task.key:
        raise Obsolete(
            f"The key of {task.table} changed while it was scanned.", "Take the baseline again."
        )
    return chunk


class _Parts:
    """Sorts messages by topic in a buffer of bounded size, and writes a part for each topic."""

    def __init__(self, storage: Storage, baseline: str, number: int) -> None:
        self.written: list[Written] = []
        self._storage = storage
        self._baseline = baseline
        self._number = number
        self._schema = Table("")
        self._text: defaultdict[str, bytearray] = defaultdict(bytearray)
        self._rows: Counter[str] = Counter()
        self._size = 0

    def add(self, schema: Table, messages: Iterable[Message]) -> None:
        if schema != self._schema or self._size > _BUFFER_BYTES:
            self.flush()
            self._schema = schema
        for topic, run in itertools.groupby(messages, attrgetter("topic")):
            bodies = [message.body for message in run]
            self._rows[topic] += len(bodies)
            lines = b"\n".join([*bodies, b""])
            self._text[topic] += lines
            self._size += len(lines)

    def flush(self) -> None:
        compressor = zstandard.ZstdCompressor(level=1, write_checksum=True)
        for topic, text in self._text.items():
            packed = compressor.compress(text)
            file = f"{self._number:06}-{uuid.uuid4().hex[:16]}.jsonl.zst"
            self._storage.write(f"{self._baseline}/{file}", packed)
            digest = hashlib.sha256(packed).hexdigest()
            part = Part(file, topic, self._schema.name, 0, self._rows[topic], len(packed), digest)
            self.written.append(Written(part, self._schema))
        self._text.clear()
        self._rows.clear()
        self._size = 0
