"""Where events came from. A transaction costs a few integers; positions are built on demand."""

from collections.abc import Mapping
from typing import Any

import msgspec

from adpipe.plugin import Position
from adpipe_mysql.position import BinlogPosition, Gtids


class Stretch(msgspec.Struct, frozen=True, gc=False):
    """What consecutive transactions share: a file, and a run of GTIDs with rising numbers."""

    file: str
    created: int
    server: str
    mariadb: bool
    prepared: dict[str, str]
    #: The transactions before the run; None if they are not known.
    base: Gtids | None
    #: A GTID of the run is this text and a number. Empty where there are no GTIDs.
    stem: str = ""
    first: int = 1

    def gtids(self, through: int) -> Gtids | None:
        if self.base is None or not self.stem or through < self.first:
            return self.base
        return self.base.add(self.stem[:-1], self.first, through)

    def position(
        self, through: int, offset: int, done: int = 0, within: str | None = None
    ) -> Position:
        gtids = self.gtids(through)
        return BinlogPosition(
            file=self.file, offset=offset, server=self.server, mariadb=self.mariadb,
            created=self.created, gtids=None if gtids is None else str(gtids), within=within,
            done=done, prepared=self.prepared,
        ).dump()  # fmt: skip


class Transaction:
    """The `Origin` of one transaction's events. An event's index counts changes from 1."""

    def __init__(self, stretch: Stretch, number: int, offset: int, server_id: int) -> None:
        self.stretch = stretch
        self.number = number
        self.offset = offset
        self.server_id = server_id
        self.label: str | None = None
        self.fields: dict[str, Any] | None = None
        # These are known at the commit, which comes before the last event is handed out.
        self.xid: int | None = None
        self.after = stretch
        self.end = 0
        self.last_index = -1

    def name(self) -> str:
        """The GTID, or failing that a name that no other transaction of any log has."""
        if self.label is None:
            stretch = self.stretch
            if stretch.stem:
                self.label = f"{stretch.stem}{self.number}"
            else:
                self.label = f"{stretch.file}:{self.offset}@{stretch.created}"
        return self.label

    @property
    def transaction(self) -> str:
        return self.name()

    @property
    def gtid(self) -> str | None:
        return self.name() if self.stretch.stem else None

    @property
    def source(self) -> Mapping[str, Any]:
        if self.fields is None:
            self.fields = {
                "file": self.stretch.file,
                "offset": self.offset,
                "gtid": self.name() if self.stretch.stem else None,
                "server_id": self.server_id,
            }
        return self.fields

    def position(self, index: int, /) -> Position:
        if index == self.last_index:
            return self.after.position(self.number, self.end)
        within = self.gtid if index else None
        return self.stretch.position(self.number - 1, self.offset, index, within)
