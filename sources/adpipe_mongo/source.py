"""The MongoDB source."""

import re
from collections.abc import Iterable, Mapping
from contextlib import closing
from datetime import datetime

from bson import Timestamp

from adpipe.plugin import (
    AdpipeError,
    Batch,
    ConfigError,
    Finding,
    Position,
    Source,
    SourceContext,
    Store,
)
from adpipe_mongo import extended_json
from adpipe_mongo import position as positions
from adpipe_mongo.checks import findings
from adpipe_mongo.connection import connect, explained, identify, oldest_change
from adpipe_mongo.cursor import ChangeCursor
from adpipe_mongo.scanner import MongoScanner
from adpipe_mongo.settings import SCHEMES, MongoSettings
from adpipe_mongo.stream import Stream, require_history

# The server builds the result of `$out`, convertToCapped or a rename across databases under a
# random name, then renames it. Each would leave a topic, and an index or table, behind.
_WORKING_COLLECTION = re.compile(
    r"[^.]+\.tmp(\.agg_out\.[0-9a-f-]{36}|[\w-]{5}\.(renameCollection|convertToCapped\..+))"
)


class MongoSource(Source[MongoSettings]):
    Settings = MongoSettings
    schemes = SCHEMES
    to_json = staticmethod(extended_json.to_json)  # type: ignore[assignment]

    def __init__(self, settings: MongoSettings, context: SourceContext) -> None:
        super().__init__(settings, context)
        self._stream = Stream(settings, self._captures)

    def locate(self, start: str | Mapping[str, str]) -> Position:
        named = None if start in ("now", "earliest") else _named(start)
        with explained(), connect(self.settings) as client:
            identify(client)
            if named:
                require_history(client, named)
                return named
            if start == "now":
                with closing(ChangeCursor(self.settings)) as cursor:
                    return positions.after(cursor.open(None))
            if oldest := oldest_change(client):
                return positions.starting_at(oldest)
        raise AdpipeError(
            "Where the oplog begins cannot be read: that takes a replica set, and the role `read` "
            "on its database `local`.",
            "Start at `snapshot`, or at a time: {time: 2026-01-02T03:04:05Z}.",
        )

    def open(self, position: Position, store: Store) -> None:
        self._stream.open(position)

    def read(self, limit: int, timeout: float) -> Batch | None:
        return self._stream.read(timeout)

    def close(self) -> None:
        self._stream.close()

    def scanner(self) -> MongoScanner:
        return MongoScanner(self.settings, self._captures)

    def check(self, position: Position | None) -> Iterable[Finding]:
        return findings(self.settings, self._captures, position)

    def skips(self, current: Position, new: Position) -> bool:
        here, there = positions.cluster_time(current), positions.cluster_time(new)
        # Tokens sort in stream order, and a bare time comes before all tokens that carry it.
        return (there, new.get("token", "")) > (here, current.get("token", ""))

    def describe(self, position: Position) -> str:
        return positions.spell(positions.cluster_time(position))

    def _captures(self, table: str) -> bool:
        return not _WORKING_COLLECTION.fullmatch(table) and self.context.captures(table)


def _named(start: str | Mapping[str, str]) -> Position:
    match start:
        case {"token": str(token), **rest} if not rest and positions.is_token(token.upper()):
            return positions.after(token.upper())
        case {"time": str(time), **rest} if not rest:
            try:
                seconds = int(datetime.fromisoformat(time).timestamp())
                return positions.starting_at(Timestamp(seconds, 0))
            except ValueError:
                pass
    raise ConfigError(
        f"MongoDB cannot start at {start}.",
        "Use now, earliest, snapshot, {time: 2026-01-02T03:04:05Z} or {token: RESUME_TOKEN}.",
    )
