"""Sorts a batch of messages into what each topic's table must do."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from adpipe import JSON_NULL, Message
from adpipe.plugin import Row, Table, open_envelope
from adpipe_sql.base import Unfit
from adpipe_sql.keyless import RowChange
from adpipe_sql.values import NotBase64


@dataclass
class TopicChanges:
    schema: Table
    #: The table is to be emptied first.
    truncate: bool = False
    rows: list[RowChange] = field(default_factory=list)


def by_topic(messages: Sequence[Message]) -> dict[str, TopicChanges]:
    topics: dict[str, TopicChanges] = {}
    for message in messages:
        if message.op == "truncate":
            topics[message.topic] = TopicChanges(message.event.schema, truncate=True)
        elif message.op in ("write", "update", "delete"):
            if (topic := topics.get(message.topic)) is None:
                topic = topics[message.topic] = TopicChanges(message.event.schema)
            topic.schema = message.event.schema
            topic.rows.append(row_change(message))
    return topics


def row_change(message: Message) -> RowChange:
    sent = open_envelope(message.body)
    key = _restore(sent.key, message.key, message) if sent.key else None
    if key and sent.op == "delete":
        return RowChange(sent.id, sent.seq, key, None)
    if not isinstance(sent.data, dict):
        raise Unfit("its data is not a mapping of columns")
    row = _restore(sent.data, message.data, message)
    if key:
        if differing := [column for column in key if row.get(column, key[column]) != key[column]]:
            raise Unfit(f"its key and its data have different values for `{differing[0]}`")
        return RowChange(sent.id, sent.seq, key, row | key)
    if sent.op == "delete":
        return RowChange(sent.id, sent.seq, None, None, row)
    if sent.op == "update" and not isinstance(sent.old, dict):
        raise Unfit("it has neither a key nor `old`, so nothing tells which row it updates")
    return RowChange(sent.id, sent.seq, None, row, sent.old if sent.op == "update" else None)


def _restore(row: Row, original: Any, message: Message) -> Row:
    """Bring back the two distinctions that JSON loses and a table would show."""
    if not isinstance(original, dict):
        return row
    for column, value in original.items():
        if value is JSON_NULL and row.get(column, 0) is None:
            row[column] = JSON_NULL
    for declared in message.event.schema.columns if message.data is not message.event.row else ():
        text = row.get(declared.name)
        if declared.kind == "binary" and type(text) is str and text == original.get(declared.name):
            row[declared.name] = NotBase64(text)
    return row
