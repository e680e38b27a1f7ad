"""Reading, in order, the parts of an event that is off the hot path."""

from adpipe_mysql.binlog import native


class Cursor:
    def __init__(self, data: bytes, at: int = 0) -> None:
        self.data = data
        self.at = at

    def __bool__(self) -> bool:
        return self.at < len(self.data)

    def take(self, count: int) -> bytes:
        self.at += count
        return native.cut(self.data, self.at - count, self.at)

    def rest(self) -> bytes:
        return self.take(len(self.data) - self.at)

    def number(self, width: int) -> int:
        return int.from_bytes(self.take(width), "little")

    def packed(self) -> int:
        """The protocol's length-encoded integer."""
        first = self.number(1)
        if first in (251, 255):
            raise ValueError("a length is malformed")
        return first if first < 251 else self.number({252: 2, 253: 3, 254: 8}[first])

    def counted(self) -> bytes:
        return self.take(self.packed())

    def varying(self) -> int:
        """An integer of MySQL's newer events, whose low one bits count its further bytes."""
        first = self.number(1)
        more = (~first & (first + 1)).bit_length() - 1
        rest = self.number(more)
        return rest if more == 8 else (rest << 8 | first) >> (more + 1)
