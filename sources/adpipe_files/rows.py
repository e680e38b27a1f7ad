"""What is known of a file, and the row that handlers see."""

import os
import re
from datetime import UTC, datetime, timedelta
from typing import Self

import msgspec

from adpipe.plugin import Row

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)
_EARLIEST = (datetime.min.replace(tzinfo=UTC) - _EPOCH) // _MICROSECOND
_LATEST = (datetime.max.replace(tzinfo=UTC) - _EPOCH) // _MICROSECOND
_LOOKS_ESCAPED = re.compile(rb"\\(?=x[0-9a-f]{2})")
_ESCAPE = re.compile(rb"\\x([0-9a-f]{2})")


def to_text(path: bytes) -> str:
    r"""A path as text, reversibly: a byte that is not UTF-8 becomes \xNN."""
    return _LOOKS_ESCAPED.sub(rb"\\x5c", path).decode(errors="backslashreplace")


def to_bytes(text: str) -> bytes:
    return _ESCAPE.sub(lambda match: bytes([int(match[1], 16)]), text.encode(errors="replace"))


class Stamp(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """While this stays the same, so does the content: no program can set `ctime_ns`."""

    size: int
    mtime_us: int
    ctime_ns: int
    inode: int

    @classmethod
    def of(cls, status: os.stat_result) -> Self:
        mtime = min(max(status.st_mtime_ns // 1000, _EARLIEST), _LATEST)
        return cls(status.st_size, mtime, status.st_ctime_ns, status.st_ino)

    @property
    def changed_at(self) -> float:
        return self.ctime_ns / 1e9


class Version(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """One state of one file."""

    stamp: Stamp
    #: None for a file that was there before the pipeline, until it has been read.
    sha256: bytes | None

    def row(self, path: bytes) -> Row:
        return {
            "path": to_text(path),
            "size": self.stamp.size,
            "mtime": _EPOCH + self.stamp.mtime_us * _MICROSECOND,
            "sha256": self.sha256 and self.sha256.hex(),
        }


def same_row(one: Version | None, other: Version | None) -> bool:
    """Whether a copy that holds `one` needs no message to hold `other`. None is no file."""
    if one is None or other is None:
        return one is other
    if one.sha256 is None or other.sha256 is None:
        return one.stamp == other.stamp
    return one.sha256 == other.sha256 and one.stamp.mtime_us == other.stamp.mtime_us
