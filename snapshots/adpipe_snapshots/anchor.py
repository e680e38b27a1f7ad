"""The two things that happen inside the pipeline: anchoring a baseline, and superseding it.

Both run on the pipeline's thread, so a stale mark is either wholly before an anchor or after it.
"""

import logging
import threading
import time
from contextlib import closing

import msgspec

from adpipe.plugin import AdpipeError, redact
from adpipe.runtime import Control, PipelineConfig, State, Steps
from adpipe_snapshots.manifest import Notice, Stream
from adpipe_snapshots.records import Anchor, Records, Tidings, shelf_of

#: How long the pipeline waits for the folder to take a notice, once for each baseline.
_NOTICE_WAIT = 2.0

log = logging.getLogger(__name__)
_states: dict[object, State] = {}


def anchor(control: Control) -> Steps:
    seq, pipeline, streams = control.take_seq(), control.pipeline, []
    with closing(State(pipeline)) as state:
        Records(state, pipeline.name).set_last_anchor(seq)
    versions = control.dispatcher.versions
    # Increments from other handlers than the baseline's would not complete it.
    for name, sink in pipeline.sinks.items() if versions == control.arguments["handlers"] else ():
        if mark := control.with_sink(name, lambda sink: sink.mark(control.arguments["id"], seq)):
            streams.append(Stream(name, sink.type, sink.settings.topics, mark))
    record = control.state.record()
    return msgspec.to_builtins(
        Anchor(
            seq, control.position, time.time(), record.stale_count, record.timeline, versions,
            streams,
        )
    )  # fmt: skip
    yield


def supersede(pipeline: PipelineConfig, table: str, reason: str) -> None:
    """Note that all baselines begun so far are superseded, and try to tell the folder."""
    records = Records(_open_state(pipeline), pipeline.name)
    seq, earlier = records.last_anchor(), records.tidings()
    if seq <= (earlier.notice.seq if earlier else 0):
        return
    notice = Notice(seq=seq, reason=redact(f"{table} went stale: {reason}"))
    records.set_tidings(Tidings(notice, time.time()))

    def tell() -> None:
        try:
            tell_folder(pipeline, records)
        except AdpipeError as error:
            log.warning("The folder of baselines does not yet show them superseded. %s", error)

    teller = threading.Thread(target=tell, name="baseline notice", daemon=True)
    teller.start()
    teller.join(_NOTICE_WAIT)


def tell_folder(pipeline: PipelineConfig, records: Records) -> None:
    if tidings := records.untold():
        shelf_of(pipeline).supersede(tidings.notice)
        records.set_told(tidings.notice.seq)


def _open_state(pipeline: PipelineConfig) -> State:
    """Kept open, as some tables go stale with every transaction."""
    if pipeline.state not in _states:
        _states.clear()
        _states[pipeline.state] = State(pipeline)
    return _states[pipeline.state]
