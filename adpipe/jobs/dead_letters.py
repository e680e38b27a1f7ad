"""Retrying and dropping dead letters.

Later changes have passed a dead letter, so its row is not sent as it was: the key's current state
is. Only what no later change replaces (a notification, a row with no key) is replayed.
"""

import uuid
from collections.abc import Iterator
from datetime import datetime
from functools import partial
from typing import Any

import msgspec

from adpipe.encoding import decode_message, overwritten, same_value
from adpipe.events import Event, Message, Place, Row
from adpipe.jobs import Steps
from adpipe.jobs.control import Control
from adpipe.schema import Table
from adpipe.state.dead_letters import DeadLetter

_ROW_OPS = ("write", "update", "delete", "snapshot")


def retry(control: Control) -> Steps:
    """Returns how many letters were retried. One that fails again is stored again."""
    letters, retried, last = control.state.dead_letters, 0, None
    control.drain()
    marks = [mark for mark in control.state.stale.all() if mark.staleness.cause == "dead letter"]
    tables = {table.name: table for table in control.scanner.tables()}
    for number, letter in _chosen(control):
        message = decode_message(letter.message.encode()) if letter.message else None
        if message and (message.op == "event" or letter.key is None):
            if message.op != "truncate":
                control.send([message], [letter.sink or ""])
        elif (letter.event_id, letter.sink) != last:  # one event may have left many
            _handle_again(control, letter, tables.get(letter.table))
            last = (letter.event_id, letter.sink)
        control.once_delivered(partial(letters.remove, number=number))
        retried += 1
        yield None
    control.drain()
    left = {(letter.table, letter.sink) for _, letter in letters.all()}
    control.clear_stale(
        mark
        for mark in marks
        if not left & {(mark.staleness.table, None), (mark.staleness.table, mark.sink)}
    )
    failed = sum(1 for _ in letters.all(after=control.arguments["newest"]))
    return {"retried": retried, "failed": failed}


def drop(control: Control) -> Steps:
    """Their tables stay stale, since the changes never arrived."""
    dropped = 0
    for number, _ in _chosen(control):
        control.once_delivered(partial(control.state.dead_letters.remove, number=number))
        dropped += 1
        yield None
    return {"dropped": dropped}


def _chosen(control: Control) -> Iterator[tuple[int, DeadLetter]]:
    numbers, newest = control.arguments["numbers"], control.arguments["newest"]
    for number, letter in control.state.dead_letters.all():
        if number > newest:
            return
        if not numbers or number in numbers:
            yield number, letter


def _handle_again(control: Control, letter: DeadLetter, table: Table | None) -> None:
    event = _restore(control, letter, table)
    sinks = [letter.sink] if letter.sink else None
    current = _current_state(control, event, table) if letter.op in _ROW_OPS else []
    if letter.op in _ROW_OPS and (event.key is None or current == [event]):
        control.send_events([event], sinks, None if letter.sink is None else _is_state)
        return
    if letter.sink is None:  # the handler never finished, so its notifications are still owed
        control.send_events([event], sinks, lambda message: not _is_state(message))
    control.send_events(current, sinks, _is_state)


def _is_state(message: Message) -> bool:
    return message.op != "event"


def _restore(control: Control, letter: DeadLetter, table: Table | None) -> Event[Any]:
    key, row, old = letter.key, letter.row, letter.old
    if table and letter.op in _ROW_OPS:
        typed = partial(control.scanner.from_json, table.name)
        key, row, old = (values and typed(values) for values in (key, row, old))
    return Event(
        op="write" if letter.op == "snapshot" else letter.op,
        table=letter.table,
        key=key,
        row=row,
        old=old,
        overwritten=None if old is None else overwritten(old, row),
        id=letter.event_id,
        time=datetime.fromisoformat(letter.time),
        origin=Place(letter.position, letter.source),
        index=0,
        schema=table or Table(letter.table),
        snapshot=letter.op == "snapshot",
    )


def _current_state(control: Control, event: Event[Any], table: Table | None) -> list[Event[Any]]:
    """Events that bring each key that `event` touched to what the source now holds."""
    if event.key is None:
        return []

    def read(key: Row) -> Row | None:
        found = control.dispatcher.reader.find(event.table, list(key), [list(key.values())])
        # The source may match keys more loosely than consumers do, such as by ignoring case.
        exact = (row for row in found if all(same_value(row[n], key[n]) for n in key))
        return next(exact, None) if table else None

    def restated(op: str, key: Row, row: Row, old: Row | None = None) -> Event[Any]:
        return msgspec.structs.replace(
            event, op=op, key=key, row=row, old=old, overwritten=old and overwritten(old, row),
            id=f"retry:{uuid.uuid4().hex}", snapshot=event.snapshot and op == "write",
        )  # fmt: skip

    now = read(event.key)
    earlier_key = {name: (event.old or event.key)[name] for name in event.key}
    if not same_value(earlier_key, event.key):
        rows = [(earlier_key, read(earlier_key), event.old or {}), (event.key, now, event.row)]
        return [restated("write" if row else "delete", key, row or was) for key, row, was in rows]
    if event.op == "delete":
        return [restated("write", event.key, now) if now else event]
    if now is None:
        return [restated("delete", event.key, event.old or event.row)]
    return [event if same_value(now, event.row) else restated(event.op, event.key, now, event.old)]
