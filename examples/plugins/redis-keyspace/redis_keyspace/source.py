"""Follows Redis keyspace notifications.

Redis keeps no log: a notification that nobody receives is gone. So there is no place to resume at,
and every opening but the first reports the table stale, which tells the user how to mend the copy.
"""

import time
import uuid
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

from adpipe import Event
from adpipe.plugin import (
    AdpipeError,
    Batch,
    ConfigError,
    Place,
    Position,
    Row,
    Source,
    SourceContext,
    Store,
)
from redis_keyspace.keys import KeyScanner, KeyspaceSettings, connect, explained, read_rows

_NOW: Position = {"format": 1}
_PING_EVERY = 0.2


class KeyspaceSource(Source[KeyspaceSettings]):
    Settings = KeyspaceSettings
    schemes = ("redis", "rediss")
    replays = False

    def __init__(self, settings: KeyspaceSettings, context: SourceContext) -> None:
        super().__init__(settings, context)
        self._client = connect(settings)
        self._subscription = self._client.pubsub()
        self._missed_some = False
        self._pinged_at = 0.0

    def locate(self, start: str | Mapping[str, str]) -> Position:
        if start != "now":
            raise ConfigError("Redis keeps no history.", "Start at `now` or `snapshot`.")
        self._require_notifications()
        return _NOW

    def open(self, position: Position, store: Store) -> None:
        if position != _NOW:
            raise AdpipeError("The checkpoint is not this source's.", "Upgrade redis-keyspace.")
        self._require_notifications()
        database = self._client.get_connection_kwargs().get("db", 0)
        with explained():
            self._subscription.psubscribe(f"__keyspace@{database}__:{self.settings.pattern}")
            self._subscription.get_message(timeout=None)  # the confirmation
        self._missed_some = store.get(b"opened") is not None
        store.write({b"opened": b"yes"})

    def read(self, limit: int, timeout: float) -> Batch | None:
        if self._missed_some:
            self._missed_some = False
            reason = "Redis cannot replay what changed while the pipeline was not connected"
            return Batch([self._event("stale", None, {"reason": reason, "vanished": True})], _NOW)
        is_new: dict[str, bool] = {}
        watermark = None
        with explained():
            if time.time() >= self._pinged_at + _PING_EVERY:
                # The answer queues behind every earlier notification, which makes it a watermark.
                self._pinged_at = time.time()
                self._subscription.ping(repr(self._pinged_at))
            while len(is_new) < limit and (
                notice := self._subscription.get_message(timeout=timeout)
            ):
                timeout = 0
                if notice["type"] == "pong":
                    watermark = float(notice["data"])
                    break
                is_new.setdefault(notice["channel"].partition(":")[2], notice["data"] == "new")
            # A notification names only the key, so its value is read now.
            rows = {row["key"]: row for row in read_rows(self._client, list(is_new))}
        if not is_new and watermark is None:
            return None
        events = [
            self._event("write" if new else "update", key, rows[key])
            if key in rows
            else self._event("delete", key, {"key": key})
            for key, new in is_new.items()
            if self.context.captures(self.settings.table)
        ]
        return Batch(events, _NOW, watermark=watermark)

    def close(self) -> None:
        self._subscription.close()
        self._client.close()

    def scanner(self) -> KeyScanner:
        return KeyScanner(self.settings)

    def describe(self, position: Position) -> str:
        return "the present (Redis keeps no log)"

    def _require_notifications(self) -> None:
        with explained():
            (flags,) = self._client.config_get("notify-keyspace-events").values()
        # Redis does not show `n` beside `A`. Without it, a new key comes as an update.
        if not set("KA") <= set(flags):
            raise AdpipeError(
                "Redis is not set to send the keyspace notifications that this source needs.",
                "Run, on Redis 7 or later: CONFIG SET notify-keyspace-events KAn",
            )

    def _event(self, op: str, key: str | None, row: Row) -> Event[Any]:
        return Event(
            op=op, table=self.settings.table, key=None if key is None else {"key": key}, row=row,
            old=None, overwritten=None, id=uuid.uuid4().hex, time=datetime.now(UTC),
            origin=Place(_NOW, {}), index=0, schema=self.settings.schema,
        )  # fmt: skip
