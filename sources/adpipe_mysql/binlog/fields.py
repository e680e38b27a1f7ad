"""One class for each way in which a column's value is written in a row image."""

import struct
from collections.abc import Callable
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any, Final

from adpipe_mysql.binlog import native

EPOCH: Final = datetime(1970, 1, 1, tzinfo=UTC)
_FLOAT: Final = struct.Struct("<f")


class Field:
    """Plain bytes. A value takes `width` bytes, or as many as its first `prefix` bytes say."""

    def __init__(self, width: int = 0, prefix: int = 0) -> None:
        self.width = width
        self.prefix = prefix
        #: None for a column that is no part of the row.
        self.name: str | None = None
        self.json = False
        # Where the value lies in the image at hand, and in the one before it; see rows.py.
        self.start = self.end = self.old_start = self.old_end = 0

    def read(self, data: bytes, at: int, end: int) -> Any:
        return native.cut(data, at, end)


class Converted(Field):
    """A rarer type, or text in a legacy character set."""

    def __init__(self, width: int, prefix: int, convert: Callable[[bytes], Any]) -> None:
        super().__init__(width, prefix)
        self.convert = convert

    def read(self, data: bytes, at: int, end: int) -> Any:
        return self.convert(native.cut(data, at, end))


class Utf8(Field):
    def read(self, data: bytes, at: int, end: int) -> Any:
        return native.utf8(data, at, end)


class Signed(Field):
    def read(self, data: bytes, at: int, end: int) -> Any:
        return native.sint(data, at, self.width)


class Unsigned(Field):
    def read(self, data: bytes, at: int, end: int) -> Any:
        return native.uint(data, at, self.width)


class Year(Field):
    def read(self, data: bytes, at: int, end: int) -> Any:
        year = native.little(data, at, 1)
        return year + 1900 if year else 0


class Double(Field):
    def read(self, data: bytes, at: int, end: int) -> Any:
        return native.real(data, at)


class Float(Field):
    def read(self, data: bytes, at: int, end: int) -> Any:
        return shortest_float(_FLOAT.unpack(native.cut(data, at, end))[0])


def shortest_float(exact: float) -> float:
    """The shortest decimal that gives the same 32 bits as `exact`."""
    bits = _FLOAT.pack(exact)
    # Any shorter decimal is found at six digits too, except among the subnormal numbers.
    for digits in range(6 if abs(exact) > 1.2e-38 else 1, 10):
        short = float(format(exact, f".{digits}g"))
        if abs(short) < 3.4028235677973366e38 and _FLOAT.pack(short) == bits:
            return short
    return exact


class Enum(Field):
    def __init__(self, width: int, members: list[str]) -> None:
        super().__init__(width)
        self.members = ["", *members]  # 0 is what a rejected value is stored as

    def read(self, data: bytes, at: int, end: int) -> Any:
        return self.members[native.little(data, at, self.width)]


class Fixed(Field):
    """DECIMAL: big-endian groups of nine digits either side of the point, inverted if negative."""

    def __init__(self, precision: int, scale: int) -> None:
        if not 0 <= scale <= precision <= 81 or not precision:
            raise ValueError(f"there is no DECIMAL({precision},{scale})")
        whole = precision - scale
        groups = [whole % 9, *[9] * (whole // 9 + scale // 9), scale % 9]
        self.groups = bytes([digits for digits in groups if digits])
        self.precision = precision
        self.scale = scale
        super().__init__(sum([_group_width(digits) for digits in self.groups]))

    def read(self, data: bytes, at: int, end: int) -> Any:
        negative = native.little(data, at, 1) < 0x80
        number = 0
        text = "-" if negative else ""
        for index in range(len(self.groups)):
            digits = native.little(self.groups, index, 1)
            width = _group_width(digits)
            group = native.big(data, at, width)
            top = 1
            top <<= 8 * width
            if index == 0:
                group ^= top >> 1
            if negative:
                group ^= top - 1
            limit = 1
            for _ in range(digits):
                limit *= 10
            if group >= limit:
                raise ValueError("a DECIMAL has a digit that is none")
            if self.precision <= 18:
                number = number * limit + group
            else:
                text += str(group).zfill(digits)
            at += width
        if self.precision <= 18:
            return native.scaled(Decimal, number, self.scale, negative)
        return Decimal(f"{text}E-{self.scale}")


def _group_width(digits: int) -> int:
    return 4 if digits == 9 else (digits + 1) // 2


class Date(Field):
    def read(self, data: bytes, at: int, end: int) -> Any:
        packed = native.little(data, at, 3)
        year, month, day = packed >> 9, packed >> 5 & 15, packed & 31
        try:
            return native.new_date(year, month, day)
        except ValueError:
            return f"{year:04}-{month:02}-{day:02}"


class Temporal(Field):
    """`whole` bytes of seconds, then one byte for every two of the `scale` digits of fraction."""

    def __init__(self, whole: int, scale: int) -> None:
        if not 0 <= scale <= 6:
            raise ValueError(f"a time cannot have {scale} digits of fraction")
        self.scale = scale
        self.fraction = (scale + 1) // 2
        self.unit = (0, 10_000, 100, 1)[self.fraction]
        super().__init__(whole + self.fraction)

    def micros(self, data: bytes, end: int) -> int:
        return native.big(data, end - self.fraction, self.fraction) * self.unit

    def spell(self, seconds: str, micros: int) -> str:
        """A date that Python has no value for, as the server prints it."""
        return seconds + "." + f"{micros:06}"[: self.scale] if self.scale else seconds


class DateTime(Temporal):
    def read(self, data: bytes, at: int, end: int) -> Any:
        packed = native.big(data, at, 5)
        months = packed >> 22 & 0x1FFFF
        year, month, day = months // 13, months % 13, packed >> 17 & 31
        hour, minute, second = packed >> 12 & 31, packed >> 6 & 63, packed & 63
        micros = self.micros(data, end)
        try:
            return native.new_datetime(year, month, day, hour, minute, second, micros)
        except ValueError:
            text = f"{year:04}-{month:02}-{day:02} {hour:02}:{minute:02}:{second:02}"
            return self.spell(text, micros)


class Timestamp(Temporal):
    def read(self, data: bytes, at: int, end: int) -> Any:
        micros = native.big(data, at, 4) * 1_000_000 + self.micros(data, end)
        if micros == 0:
            return self.spell("0000-00-00 00:00:00", 0)
        return EPOCH + native.new_timedelta(micros)


class Time(Temporal):
    def read(self, data: bytes, at: int, end: int) -> Any:
        # Seconds and fraction together are one number, offset by half its range.
        one = 1
        one <<= 8 * self.fraction
        number = native.big(data, at, self.width) - one * 0x800000
        size = -number if number < 0 else number
        clock = size // one
        seconds = (clock >> 12) * 3600 + (clock >> 6 & 63) * 60 + (clock & 63)
        micros = seconds * 1_000_000 + size % one * self.unit
        return native.new_timedelta(-micros if number < 0 else micros)
