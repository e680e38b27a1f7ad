"""`format: maxwell`: what Maxwell's daemon sends with its default options."""

import hashlib
import logging
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import msgspec

from adpipe import Message
from adpipe.plugin import Column, Format, encode, open_envelope
from adpipe_formats.respell import DECIMAL, MOMENT, TIME, Respeller, fraction, names, parts
from adpipe_formats.wkb import Shape

__all__ = ["Maxwell"]

log = logging.getLogger("adpipe.formats")


def _decimal(column: Column, value: Any) -> msgspec.Raw:
    parts(DECIMAL, value)
    return msgspec.Raw(value)


def _moment(column: Column, value: Any) -> str:
    day, clock, digits = parts(MOMENT, value)
    return f"{day} {clock}{fraction(column, digits)}"


def _time(column: Column, value: Any) -> str:
    sign, hours, minutes, seconds, digits = parts(TIME, value)
    return f"{sign}{hours}:{minutes}:{seconds}{fraction(column, digits)}"


@lru_cache(maxsize=1)
def _xid(transaction: str) -> int:
    """The server's own number comes only with the commit, too late for a large transaction."""
    return int.from_bytes(hashlib.blake2b(transaction.encode(), digest_size=7).digest()) >> 3


class Maxwell(Format):
    def __init__(self, pipeline: str) -> None:
        super().__init__(pipeline)
        self._respell = Respeller(
            {
                "decimal": _decimal,
                "datetime": _moment,
                "timestamp": _moment,
                "time": _time,
                "enum": lambda column, value: None if value == "" else value,
                "geometry": lambda column, value: Shape(value).text(),
            }
        )

    def bodies(self, message: Message) -> Sequence[bytes]:
        return [shaped.body for shaped in self.apply([message])]

    def apply(self, messages: Sequence[Message]) -> Sequence[Message]:
        shaped = []
        index = 0
        while index < len(messages):
            first = message = messages[index]
            index += 1
            if message.op == "truncate":
                log.warning(
                    "%s was truncated. Maxwell's format cannot say so, and its consumers still "
                    "hold the rows.",
                    message.topic,
                )
                continue
            if index < len(messages) and _is_key_change(first, messages[index]):
                message = messages[index]
                index += 1
            ends_event = index == len(messages) or messages[index].event.id != message.event.id
            body = self._body(message, None if first is message else first, ends_event)
            # Under the first `seq` of a pair, so that neither half counts as sent before it is.
            shaped.append(msgspec.structs.replace(message, seq=first.seq, body=body))
        return shaped

    def _body(self, message: Message, deleted: Message | None, ends_event: bool) -> bytes:
        event, sent = message.event, open_envelope(message.body)
        kind = "insert" if message.op == "write" else message.op
        old = sent.old
        if deleted:
            gone = open_envelope(deleted.body)
            kind, old = "update", gone.data if isinstance(gone.data, dict) else gone.key
        if (deleted or sent.key is None) and isinstance(old, dict) and isinstance(sent.data, dict):
            # These come with the whole earlier row, and Maxwell gives only what changed.
            new = (sent.key or {}) | sent.data
            old = {name: was for name, was in old.items() if encode(was) != encode(new.get(name))}
        database, table = names(message)
        fields: dict[str, Any] = {
            "database": database,
            "table": table,
            "type": "bootstrap-insert" if sent.snapshot and kind == "insert" else kind,
            "ts": int(sent.time.timestamp()),
        }
        if not sent.snapshot:
            fields["xid"] = _xid(event.transaction or event.id)
            if event.last and ends_event:
                fields["commit"] = True
            else:
                fields["xoffset"] = max(event.index - 1, 0)
        fields["data"] = self._respell(event.schema, sent.key if sent.data is None else sent.data)
        if old and kind == "update":
            fields["old"] = self._respell(event.schema, old)
        return encode(fields)


def _is_key_change(first: Message, second: Message) -> bool:
    return (
        (first.op, second.op, first.event.op) == ("delete", "write", "update")
        and first.event is second.event
        and first.topic == second.topic
        and first.key != second.key
    )
