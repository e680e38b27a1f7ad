"""Moves a pipeline's checkpoint by hand."""

import itertools
import time
import uuid

from adpipe.config import PipelineConfig
from adpipe.dispatch.dispatcher import Dispatcher
from adpipe.dispatch.topics import TopicLedger
from adpipe.engine.bookkeeping import Bookkeeper
from adpipe.engine.delivery import Effect
from adpipe.events import Position
from adpipe.jobs import Restart, Steps
from adpipe.jobs.control import Control
from adpipe.staleness import Staleness
from adpipe.state import PipelineState
from adpipe.state.lease import Lease


def set_position(control: Control) -> Steps:
    control.drain()
    move(control.pipeline, control.state, control.lease, control.arguments, control.job_id)
    raise Restart
    yield


def move(
    pipeline: PipelineConfig, state: PipelineState, lease: Lease, position: Position, job: int
) -> None:
    """Store `position`, mark the tables stale if that skips changes, and end the `job`."""
    record, source, kind = state.record(), pipeline.make_source(), pipeline.source.type
    effects: list[Effect] = []
    current = record.position
    if current and (record.source_type != kind or source.skips(current, position)):
        ledger = TopicLedger(state.store("topics"))
        dispatcher = Dispatcher(pipeline, itertools.count(), ledger=ledger)
        try:
            tables = dispatcher.owned_tables()
        finally:
            dispatcher.reader.close()
        reason = f"changes were skipped by setting the position to {source.describe(position)}"
        mark = Bookkeeper(pipeline, state, ledger).stale
        effects = [mark(Staleness(table, "position", reason, vanished=True)) for table in tables]
    with lease.writing() as connection:
        state.update(
            connection, source_type=kind, position=position, timeline=uuid.uuid4().hex, report=None
        )
        for effect in effects:
            effect(connection)
        state.jobs.update(connection, job, ended_at=time.time())
