"""Events that may yet be undone: those after a savepoint, and those of an XA transaction."""

import unicodedata
from collections.abc import Iterator
from typing import IO

from adpipe_mysql.binlog.control import exactly


class Held:
    def __init__(self, file: IO[bytes]) -> None:
        self.file = file
        self._savepoints: dict[str, int] = {}

    def add(self, event: bytes) -> None:
        self.file.write(len(event).to_bytes(4, "little"))
        self.file.write(event)

    def mark(self, savepoint: bytes) -> None:
        self._savepoints[_plain(savepoint)] = self.file.tell()

    def undo(self, savepoint: bytes) -> bool:
        """For a savepoint that was never marked, drops everything and returns False."""
        size = self._savepoints.get(_plain(savepoint))
        self.file.truncate(size or 0)
        self.file.seek(size or 0)
        return size is not None

    def events(self) -> Iterator[bytes]:
        with self.file as file:
            file.seek(0)
            while size := file.read(4):
                yield exactly(file, int.from_bytes(size, "little"))


def _plain(savepoint: bytes) -> str:
    """The server compares these names without case or accents, and quotes them as it sees fit."""
    name = savepoint.decode(errors="replace")
    if name[:1] in ("`", '"'):
        name = name[1:-1].replace(name[0] * 2, name[0])
    letters = unicodedata.normalize("NFD", name.lower())
    return "".join(letter for letter in letters if not "\u0300" <= letter <= "\u036f")
