"""MySQL's binary JSON, read into what `json.loads` makes of the text that SELECT gives."""

import base64
from typing import Any, Final

from adpipe import JSON_NULL
from adpipe_mysql.binlog import native
from adpipe_mysql.binlog.fields import Field, Fixed

#: The server allows 100.
MAX_DEPTH: Final = 150


class Json(Field):
    def __init__(self, prefix: int) -> None:
        super().__init__(0, prefix)
        self.json = True
        self.budget = 0

    def read(self, data: bytes, at: int, end: int) -> Any:
        # An empty value is what a NOT NULL column holds when it was given none.
        value = self.document(data, at, end) if at < end else None
        return JSON_NULL if value is None else value

    def document(self, data: bytes, at: int, end: int) -> Any:
        self.budget = end - at
        return self._value(data, native.little(data, at, 1), at + 1, end, 0)

    def _claim(self, at: int, count: int, end: int) -> int:
        # No byte belongs to two values. Offsets that overlap could blow a few bytes up without end.
        self.budget -= count
        if self.budget < 0 or at + count > end:
            raise ValueError("a JSON value lies outside its document")
        return at + count

    def _value(self, data: bytes, kind: int, at: int, end: int, depth: int) -> Any:
        if kind <= 3:
            return self._container(data, kind < 2, 4 if kind & 1 else 2, at, end, depth + 1)
        if kind == 12 or kind == 15:
            column_type = 0
            if kind == 15:
                column_type = native.little(data, at, 1)
                at += 1
            count = shift = 0
            while True:
                byte = native.little(data, at, 1)
                count |= (byte & 0x7F) << shift
                at += 1
                shift += 7
                if byte < 0x80:
                    break
                if shift > 28:
                    raise ValueError("a length in a JSON document does not end")
            end = self._claim(at, count, end)
            if kind == 12:
                return native.utf8(data, at, end)
            return _opaque(column_type, native.cut(data, at, end))
        self._claim(at, _width(kind), end)
        return _scalar(data, kind, at)

    def _container(self, data: bytes, keyed: bool, word: int, at: int, end: int, depth: int) -> Any:
        if depth > MAX_DEPTH:
            raise ValueError(f"a JSON document is nested more than {MAX_DEPTH} deep")
        count = native.little(data, at, word)
        size = native.little(data, at + word, word)
        if at + size > end:
            raise ValueError("a JSON value lies outside its document")
        end = at + size
        keys = at + 2 * word
        entry = keys + count * (word + 2) if keyed else keys
        self._claim(at, entry - at + count * (word + 1), end)
        members: dict[str, Any] | None = {} if keyed else None
        items: list[Any] | None = None if keyed else []
        for _ in range(count):
            kind = native.little(data, entry, 1)
            if 4 <= kind <= 8 and _width(kind) <= word:
                value = _scalar(data, kind, entry + 1)
            else:
                start = at + native.little(data, entry + 1, word)
                value = self._value(data, kind, start, end, depth)
            entry += word + 1
            if members is not None:
                start = at + native.little(data, keys, word)
                stop = self._claim(start, native.little(data, keys + word, 2), end)
                members[native.utf8(data, start, stop)] = value
                keys += word + 2
            elif items is not None:
                items.append(value)
        if keyed:
            return members
        return items


def _width(kind: int) -> int:
    if not 4 <= kind <= 11:
        raise ValueError(f"a JSON value has the unknown type {kind}")
    return 1 if kind == 4 else 2 if kind <= 6 else 4 if kind <= 8 else 8


def _scalar(data: bytes, kind: int, at: int) -> Any:
    if kind == 4:
        return (None, True, False)[native.little(data, at, 1)]
    if kind == 11:
        return native.real(data, at)
    if kind & 1:
        return native.sint(data, at, _width(kind))
    return native.uint(data, at, _width(kind))


def _opaque(column_type: int, raw: bytes) -> Any:
    """An SQL value that JSON has no type for."""
    if column_type == 246:
        scale = native.little(raw, 1, 1)
        number = Fixed(native.little(raw, 0, 1), scale).read(raw, 2, len(raw))
        return float(number) if scale else int(number)
    if column_type not in (7, 10, 11, 12):
        return f"base64:type{column_type}:{base64.encodebytes(raw).decode().rstrip()}"
    packed = native.sint(raw, 0, 8)
    clock, micros = divmod(abs(packed), 1 << 24)
    rest = f"{clock >> 6 & 63:02}:{clock & 63:02}.{micros:06}"
    if column_type == 11:
        return f"{'-' if packed < 0 else ''}{clock >> 12:02}:{rest}"
    year, month = divmod(clock >> 22, 13)
    day = f"{year:04}-{month:02}-{clock >> 17 & 31:02}"
    return day if column_type == 10 else f"{day} {clock >> 12 & 31:02}:{rest}"
