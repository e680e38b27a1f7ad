"""The config of the files source."""

import os
from typing import Literal
from urllib.parse import unquote

from adpipe.plugin import Column, Duration, Location, Size, SourceSettings, Table

#: File times move in ticks of up to 10 ms, so two writes that close can leave the same times.
CLOCK_TICKS = 0.02

_WORKING_FILES = (
    "*~", ".*.sw[a-px]", ".#*", "#*#", ".~lock.*#", "~$*", ".goutputstream-*", "*___jb_*___",
    "*.tmp", "*.part", "*.crdownload", ".nfs*", "adpipe.db", "adpipe.db-*",
)  # fmt: skip


class FilesSettings(SourceSettings, frozen=True, kw_only=True):
    path: Location
    table: str = "files"
    #: Shell globs. One with a `/` is matched against the path, one without against each name in it.
    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    #: Names of files that programs keep only while they work.
    temporary: tuple[str, ...] = _WORKING_FILES
    content: Literal["none", "text", "bytes"] = "none"
    #: A larger file is delivered with null content.
    max_size: Size = 8 * 2**20
    #: How long a file must be left alone before it is delivered.
    settle: Duration = 0.5
    #: The same, for a file that a program still has open for writing.
    settle_open: Duration = 60.0
    #: Compare the folder this often instead of using inotify, as network filesystems need.
    poll: Duration | None = None
    #: With inotify, how often to compare the whole folder all the same.
    rescan: Duration = 300.0

    def __post_init__(self) -> None:
        if not self.path or ("://" in self.path and not self.path.startswith("file://")):
            raise ValueError("`path` must name a folder of this machine")
        if self.settle < CLOCK_TICKS:
            raise ValueError("`settle` must be at least 20ms, because file times are no finer")
        if self.poll == 0 or self.rescan == 0:
            raise ValueError("`poll` and `rescan` must be above zero")
        if self.scan.url:
            raise ValueError("a folder has no replica, so `scan` takes no `url`")

    @property
    def root(self) -> str:
        if self.path.startswith("file://"):
            return os.path.abspath(unquote(self.path.removeprefix("file://")))
        return os.path.abspath(self.path)

    @property
    def schema(self) -> Table:
        columns = [
            Column("path", "text", nullable=False),
            Column("size", "integer", nullable=False, size=64),
            Column("mtime", "timestamp", nullable=False, scale=6),
            Column("sha256", "text", size=64),
        ]
        if self.content != "none":
            columns.append(Column("content", "text" if self.content == "text" else "binary"))
        return Table(self.table, ("path",), tuple(columns))
