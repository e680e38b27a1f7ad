"""The rows that a rebuild starts from."""

import itertools
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from adpipe import Message
from adpipe.plugin import Position, Table
from adpipe.runtime import Config, Dispatcher, PipelineConfig, State, Throttle

log = logging.getLogger(__name__)


class Start(NamedTuple):
    #: The stored baseline's id; None for a scan that is not kept.
    id: str | None
    #: `messages`, then every change after this position, equal the source.
    position: Position
    #: About how many messages there are.
    size: int
    messages: Iterator[Message]


@contextmanager
def choose_baseline(
    config: Config, pipeline: PipelineConfig, state: State, newer_than: int | None
) -> Iterator[Start]:
    with _direct_scan(pipeline, state) as start:
        yield start


@contextmanager
def _direct_scan(pipeline: PipelineConfig, state: State) -> Iterator[Start]:
    """For a pipeline that has nowhere to keep baselines."""
    checkpoint = state.pipeline(pipeline.name).record().position
    position = checkpoint or pipeline.make_source().locate("now")
    with Dispatcher(pipeline, itertools.count(time.time_ns() // 1000)) as dispatcher:
        dispatcher.on_stage("snapshot")
        dispatcher.reader.horizon = position
        tables, left_out = dispatcher.snapshot_tables()
        for table, why in left_out.items():
            log.warning("%s is left out of the scan: %s.", table, why)
        size = sum(dispatcher.reader.scanner.estimate(table.name) or 0 for table in tables)
        yield Start(None, position, size, _scanned(pipeline, dispatcher, tables))


def _scanned(
    pipeline: PipelineConfig, dispatcher: Dispatcher, tables: list[Table]
) -> Iterator[Message]:
    throttle = Throttle(pipeline.source.settings.scan.rows_per_second)
    limit = throttle.limit(pipeline.stages.snapshot_batch)
    for table in tables:
        for chunk in dispatcher.reader.scanner.chunks(table.name, limit=limit):
            yield from dispatcher.render(chunk)
            time.sleep(throttle.delay(len(chunk.rows)))
