"""Calls the handlers of one event, and gives its finished messages."""

from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

from adpipe.dispatch.finishing import Finisher, check, each_message, split_key_change
from adpipe.dispatch.routing import Method, Router
from adpipe.dispatch.topics import TopicLedger
from adpipe.events import ROW_OPS, Event, Message
from adpipe.handler import Handler
from adpipe.staleness import Staleness


class Caller:
    def __init__(self, router: Router, ledger: TopicLedger, finisher: Finisher) -> None:
        self._router = router
        self._ledger = ledger
        self._finish = finisher.finish
        self._method: Method | None = None

    @property
    def last_called(self) -> str:
        """Such as "Ads.on_write"."""
        owner = getattr(self._method, "__self__", None)
        return f"{type(owner).__name__}.{getattr(self._method, '__name__', 'handler')}"

    def messages(self, event: Event[Any], stale: list[Staleness]) -> Iterable[Message]:
        """What a handler yields is asked for only as the result is iterated. Adds to `stale`."""
        op, table = event.op, event.table
        if op not in ROW_OPS:
            return self._of_table(event, stale)
        methods = self._router[table].methods["snapshot" if event.snapshot else op]
        if len(methods) != 1:
            return self._of_row(event, self._call_each(methods, event))
        self._method = method = methods[0]
        message = method(event)
        # Most changes are one message under the event's own key, which needs no check or split.
        if (
            type(message) is Message
            and message.op is op
            and (key := message.key) is event.key
            and message.old_key is None
            and type(message.topic) is str
            and message.topic in self._ledger.topics[table]
            and not (key and event.overwritten and not event.overwritten.keys().isdisjoint(key))
        ):
            return (self._finish(message, event, 0),)
        return self._of_row(event, each_message(message))

    def _call_each(self, methods: list[Method], event: Event[Any]) -> Iterator[Message]:
        for method in methods:
            self._method = method
            # One handler's edits to a row must not show in the next one's.
            own = event if method is methods[-1] else _with_own_rows(event)
            yield from each_message(method(own))

    def _of_row(self, event: Event[Any], given: Iterable[Message]) -> Iterator[Message]:
        count = 0
        for message in given:
            self._note(check(message))
            for half in split_key_change(message):
                yield self._finish(half, event, count)
                count += 1

    def _of_table(self, event: Event[Any], stale: list[Staleness]) -> Iterator[Message]:
        if event.op == "stale":
            reason, vanished = event.row["reason"], event.row["vanished"]
            stale.append(Staleness(event.table, "source", reason, vanished))
            return
        tables = event.row["tables"] if event.op == "commit" else [event.table]
        wanted = [method for table in tables for method in self._router[table].methods[event.op]]
        count, cleared = 0, set()
        for method in dict.fromkeys(wanted):
            self._method = method
            for message in map(check, each_message(method(event))):
                if message.op == "truncate":
                    if self._shares(message.topic, event, method):
                        continue
                    cleared.add(message.topic)
                self._note(message)
                yield self._finish(message, event, count)
                count += 1
        if event.op == "truncate" and (reason := self._leftovers(event.table, cleared)):
            stale.append(Staleness(event.table, "truncate", reason, vanished=True))

    def _shares(self, topic: str, event: Event[Any], method: Method) -> bool:
        """Whether clearing `topic` could remove the rows of another table."""
        claims = getattr(method, "__self__", Handler).tables
        # Rows may have reached consumers by a baseline alone, unseen by the ledger.
        may_merge = list(claims) != [event.table] and event.schema.short_name not in topic
        return may_merge or self._ledger.is_shared(topic, event.table)

    def _leftovers(self, table: str, cleared: set[str]) -> str | None:
        """Why a truncate has left rows in some copy, if it has."""
        route = self._router[table]
        if not route.methods["truncate"]:
            return "it was truncated, and no handler has on_truncate"
        if not route.owned:
            return None  # its followers have restated what depended on it
        if kept := sorted(self._ledger.topics[table] - cleared):
            return f"it was truncated, but its topic {kept[0]} is shared or was not cleared"
        return None if cleared else "it was truncated, and no topic of its own was cleared"

    def _note(self, message: Message) -> None:
        if message.op != "event":
            self._ledger.note(message.event.table, message.topic)


def _with_own_rows(event: Event[Any]) -> Event[Any]:
    rows = {name: getattr(event, name) for name in ("row", "old", "overwritten")}
    return msgspec.structs.replace(event, **{n: row and dict(row) for n, row in rows.items()})
