"""What the author of a source, sink or format needs."""

from adpipe.copies import CopySink, Holding, Record, Topics
from adpipe.durable import durable_file, sync_folder
from adpipe.encoding import decode_message, encode, format_time, open_envelope, overwritten, plain
from adpipe.errors import AdpipeError, ConfigError, Unavailable
from adpipe.events import Origin, Place, Position, Row
from adpipe.findings import Finding
from adpipe.formats import Format, FormatSettings, open_format
from adpipe.hooks import Schedule, hookimpl
from adpipe.patterns import Patterns
from adpipe.registry import needs_extra
from adpipe.retry import retrying
from adpipe.scan import Chunk, Cursor, Match, Scanner
from adpipe.schema import Column, Table
from adpipe.secrets import redact
from adpipe.settings import (
    Count,
    DatabaseUrl,
    Duration,
    Location,
    Secret,
    Settings,
    SinkSettings,
    Size,
    SourceSettings,
    Tls,
    Url,
    parse_duration,
)
from adpipe.sink import Receipt, Rejection, Sink, SinkContext
from adpipe.source import Batch, Source, SourceContext, Store

__all__ = [
    "AdpipeError", "Batch", "Chunk", "Column", "ConfigError", "CopySink", "Count", "Cursor",
    "DatabaseUrl", "Duration", "Finding", "Format", "FormatSettings", "Holding", "Location",
    "Match", "Origin", "Patterns", "Place", "Position", "Receipt", "Record", "Rejection", "Row",
    "Scanner", "Schedule", "Secret", "Settings", "Sink", "SinkContext", "SinkSettings", "Size",
    "Source", "SourceContext", "SourceSettings", "Store", "Table", "Tls", "Topics", "Unavailable",
    "Url", "decode_message", "durable_file", "encode", "format_time", "hookimpl", "needs_extra",
    "open_envelope", "open_format", "overwritten", "parse_duration", "plain", "redact", "retrying",
    "sync_folder",
]  # fmt: skip
