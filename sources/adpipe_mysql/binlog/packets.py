"""From the blocks that the socket gives to whole events, each with its checksum verified."""

import io
from collections.abc import Callable
from typing import IO, Final

from zlib_ng.zlib_ng import crc32

from adpipe_mysql.binlog import native
from adpipe_mysql.binlog.codes import FORMAT_DESCRIPTION, HEADER, PAYLOAD

_FULL_PACKET: Final = 0xFFFFFF
_LARGE: Final = 1 << 19
# What CRC32 gives for any bytes followed by their own checksum.
_RESIDUE: Final = 0x2144DF1C


class Ended(Exception):
    """The server ended the dump: its error number and text, or 0 if it had no more to send."""


class Packets:
    """A large compressed transaction goes to a file from `spool`, to stay out of memory."""

    def __init__(self, spool: Callable[[], IO[bytes]]) -> None:
        self.spool = spool
        self.buffer = b""
        self.at = 0
        self.checksum = 4  # the session asks for one on the events before the first file
        #: All of the last event of which only the header was returned.
        self.payload: IO[bytes] | None = None
        self.large: IO[bytes] | None = None
        self.crc = self.remaining = 0
        self.continued = False

    def feed(self, block: bytes | memoryview) -> None:
        self.buffer = self.buffer[self.at :] + block
        self.at = 0

    def take(self) -> bytes | None:
        """The next event without its checksum, or None if it has not all arrived."""
        if self.large is not None:
            return self._gather()
        data, start = self.buffer, self.at + 4
        if start > len(data):
            return None
        size = native.little(data, self.at, 3)
        if size >= _LARGE:
            if start + 1 + HEADER > len(data):
                return None
            compressed = native.little(data, start + 5, 1) == PAYLOAD
            self.large = self.spool() if compressed else io.BytesIO()
            self.at, self.remaining, self.crc = start + 1, size - 1, 0
            self.continued = size == _FULL_PACKET
            return self._gather()
        end = start + size
        if end > len(data):
            return None
        self.at = end
        if native.little(data, start, 1) != 0:
            raise _ending(native.cut(data, start, end))
        start += 1
        if size <= HEADER + self.checksum or native.little(data, start + 9, 4) != size - 1:
            raise ValueError("its length is not that of its packet")
        if native.little(data, start + 4, 1) == FORMAT_DESCRIPTION:
            return self._describe(native.cut(data, start, end))
        event = native.cut(data, start, end - self.checksum)
        if self.checksum and crc32(event) != native.uint(data, end - 4, 4):
            raise ValueError("its checksum does not match")
        return event

    def claim(self, event: bytes) -> IO[bytes]:
        """The compressed transaction that `take` returned last, as a file."""
        if len(event) > HEADER or self.payload is None:
            return io.BytesIO(event)
        file, self.payload = self.payload, None
        return file

    def _describe(self, event: bytes) -> bytes:
        """A file's first event says whether the others have checksums."""
        algorithm = native.little(event, len(event) - 5, 1)
        if algorithm > 1:
            raise ValueError(f"it names the unknown checksum algorithm {algorithm}")
        self.checksum = 4 * algorithm
        # The flag that the file is still open is left out of the sum.
        closed = event[:17] + bytes([native.little(event, 17, 1) & 0xFE]) + event[18:]
        if self.checksum and crc32(closed) != _RESIDUE:
            raise ValueError("its checksum does not match")
        return event[:-5]

    def _gather(self) -> bytes | None:
        large = self.large
        assert large is not None
        while self.remaining or self.continued:
            if not self.remaining:
                if self.at + 4 > len(self.buffer):
                    return None
                self.remaining = native.little(self.buffer, self.at, 3)
                self.continued = self.remaining == _FULL_PACKET
                self.at += 4
                continue
            piece = self.buffer[self.at : self.at + self.remaining]
            if not piece:
                return None
            large.write(piece)
            self.crc = crc32(piece, self.crc)
            self.at += len(piece)
            self.remaining -= len(piece)
        self.large = None
        size = large.tell()
        large.truncate(size - self.checksum)
        large.seek(0)
        header = large.read(HEADER)
        if native.little(header, 9, 4) != size:
            raise ValueError("its length is not that of its packet")
        if self.checksum and self.crc != _RESIDUE:
            raise ValueError("its checksum does not match")
        if isinstance(large, io.BytesIO):
            return large.getvalue()
        if self.payload is not None:  # it was passed over
            self.payload.close()
        self.payload = large
        return header

    def close(self) -> None:
        for file in (self.large, self.payload):
            if file is not None:
                file.close()


def _ending(packet: bytes) -> Exception:
    if packet[:1] == b"\xfe":
        return Ended(0, "")
    if packet[:1] != b"\xff":
        return ValueError("its packet is of an unknown kind")
    text = packet[9:] if packet[3:4] == b"#" else packet[3:]
    return Ended(native.little(packet, 1, 2), text.decode(errors="replace"))
