"""Keeps a table for each topic. A batch and its place in the stream commit together."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from functools import partial

import msgspec
import sqlalchemy as sa

from adpipe import Message
from adpipe.plugin import AdpipeError, CopySink, Holding, Record, Row, SinkContext, Table, Topics
from adpipe_sql import dialects, keyless
from adpipe_sql.base import DatabaseSink, Unfit, cause_of, digest, places
from adpipe_sql.changes import TopicChanges, by_topic, row_change
from adpipe_sql.journal import Journal, batches
from adpipe_sql.names import Names, catalog
from adpipe_sql.settings import SqlSettings
from adpipe_sql.shaper import Shaper
from adpipe_sql.table import CopyTable

log = logging.getLogger(__name__)


class SqlSink(DatabaseSink[SqlSettings], CopySink[SqlSettings]):
    Settings = SqlSettings

    def __init__(self, settings: SqlSettings, context: SinkContext, build: str = "") -> None:
        super().__init__(settings, context)
        self._build = build
        self._names = Names(settings, context)
        self._journal = Journal(self._writer, context.timeline)
        self._tables: dict[str, CopyTable] = {}
        self._incomplete: set[str] = set()

    def open(self) -> None:
        if self._database.dialect == "mysql":
            sa.event.listen(self._database.engine, "connect", dialects.allow_any_date)
        super().open()
        self._create(catalog, batches, keyless.applied)

    def _commit(self, messages: Sequence[Message]) -> None:
        try:
            self._commit_once(messages)
        except sa.exc.DBAPIError:
            self._tables.clear()  # one may have been dropped or changed by hand
            self._commit_once(messages)

    def _commit_once(self, messages: Sequence[Message]) -> None:
        digests = self._journal.digests(messages)
        if self._journal.awaited is None:
            with self._transaction(messages[0].seq) as connection:
                self._journal.load(connection, digests[0])
        repeated = self._journal.repeated(messages, digests)
        topics = by_topic(messages[repeated:])
        for topic, changes in topics.items():
            self._fit(topic, changes, messages[0].seq)
        with self._transaction(messages[-1].seq) as connection:
            for topic, changes in topics.items():
                self._apply(connection, self._tables[topic], changes)
            self._journal.record(connection, digests, repeated)
        self._journal.committed(len(digests), repeated)

    def _fit(self, topic: str, changes: TopicChanges, seq: int) -> None:
        table = self._table(topic)
        rows = [change.after for change in changes.rows if change.after is not None]
        keys = [change.key for change in changes.rows if change.key and change.after is not None]
        if 0 < len(keys) < len(rows):
            raise Unfit("some rows have a key and some have none")
        if rows:
            shaper = self._shaper(topic, table, changes.schema, seq)
            try:
                shaper.fit_key(keys, rows)
                shaper.fit_columns(rows)
            finally:
                self._tables[topic] = shaper.table
            if table.names and not table.exists and not self._build:
                log.warning("The table %s was gone. `adpipe backfill` refills it.", table.name)

    def _apply(self, connection: sa.Connection, table: CopyTable, changes: TopicChanges) -> None:
        if not table.exists:
            return
        if changes.truncate:
            dialects.clear(connection, table.name)
            keyless.forget(connection, table.name)
        expected = set() if table.keyless else set(table.key)
        if any((change.key or {}).keys() != expected for change in changes.rows):
            raise Unfit(
                f"its key is not that of {table.name}; drop that table and run `adpipe backfill`"
            )
        if table.keyless:
            if (
                keyless.apply(connection, table, changes.rows)
                and table.name not in self._incomplete
            ):
                self._incomplete.add(table.name)
                log.warning(
                    "%s has no key, and lacks rows that the source has changed.", table.name
                )
            return
        # Only a key's last change matters, and a key that the table cannot hold is not in it.
        last = {
            table.identity(change.key): (change.key, change.after)
            for change in changes.rows
            if change.key and (change.after is not None or table.can_hold(change.key))
        }
        table.delete(connection, [key for key, row in last.values() if row is None])
        table.upsert(connection, [row for _, row in last.values() if row is not None])

    def _table(self, topic: str) -> CopyTable:
        if topic not in self._tables:
            with self._database.reading() as connection:
                self._tables[topic] = self._look_at(connection, topic, self._build)
        return self._tables[topic]

    def _look_at(self, connection: sa.Connection, topic: str, build: str) -> CopyTable:
        name, columns = self._names.find(connection, topic)
        return CopyTable(connection, _beside(name, "new", build) if build else name, columns)

    def _shaper(self, topic: str, table: CopyTable, schema: Table, seq: int | None) -> Shaper:
        if self._build and not table.exists:
            # A baseline cannot tell bytes from the text that a handler made of them.
            with self._database.reading() as connection:
                live = self._look_at(connection, topic, "").types
            text = {column for column in live if live[column].kind == "text"}
            columns = (c for c in schema.columns if c.kind != "binary" or c.name not in text)
            schema = msgspec.structs.replace(schema, columns=tuple(columns))
        transaction = partial(self._transaction, seq)
        return Shaper(topic, table, schema, self.settings, self._names, transaction)

    def expected(self, message: Message) -> Sequence[Record]:
        if not message.key or message.op not in ("write", "update", "delete"):
            return []
        try:
            change = row_change(message)
        except Unfit:
            return []
        table = self._table(message.topic)
        return [self._record(message.topic, table, change.key or {}, change.after or {})]

    def holdings(self) -> Iterable[Holding]:
        with self._database.reading() as connection:
            tables = {t: self._look_at(connection, t, "") for t in self._names.topics(connection)}
            return [
                Holding(table.name, self.context.pipeline, topic)
                for topic, table in tables.items()
                if table.exists and not table.keyless and not table.is_empty(connection)
            ]

    def records(self, topics: Topics) -> Iterator[Record]:
        for topic in topics:
            after = None
            while True:
                with self._database.reading() as connection:
                    # The pipeline may have changed the table since the last page.
                    table = self._tables[topic] = self._look_at(connection, topic, self._build)
                    rows = table.page(connection, after) if table.exists else []
                if not rows or table.keyless:
                    break
                for after in rows:
                    yield self._record(topic, table, {c: after[c] for c in table.key}, after)

    def _record(self, topic: str, table: CopyTable, key: Row, row: Row) -> Record:
        key = table.normal(key)
        id = msgspec.json.encode(key, order="sorted").decode()
        return Record(table.name, id, table.normal(row), self.context.pipeline, topic, key)

    def remove(self, records: Sequence[Record], seq: int) -> None:
        with self._transaction(seq) as connection:
            topics = self._names.topics(connection)
            tables = (self._look_at(connection, topic, self._build) for topic in topics)
            for table in tables:
                keys = [msgspec.json.decode(r.id) for r in records if r.place == table.name]
                table.delete(connection, list(filter(table.can_hold, keys)))
            self._journal.forget(connection)
        self._journal.awaited = None

    def shadow(self, build: str) -> "SqlSink":
        return SqlSink(self.settings, self.context, build)

    def swap(self, build: str, topics: Topics) -> None:
        self._tables.clear()
        self._journal.awaited = None
        with self._database.reading() as connection:
            if _tables_of(connection, "old", build):
                return
            pairs = {
                topic: [self._look_at(connection, topic, each) for each in ("", build)]
                for topic in topics
            }
        names = []
        for topic, (live, new) in pairs.items():
            if live.keyless or not (live.exists or new.exists):
                continue
            if not (live.exists and new.exists):
                model, missing = (live, new) if live.exists else (new, live)
                key = {column: model.types[column] for column in model.key}
                self._shaper(topic, missing, Table(topic), None).create(key, model.types)
            names.append((live.name, new.name, _beside(live.name, "old", build)))
        try:
            with self._transaction() as connection:
                self._journal.forget(connection)
                if names:
                    dialects.exchange(connection, names)
        except sa.exc.DBAPIError as error:
            raise AdpipeError(
                f"Cannot swap the tables in {self._database.name}: {cause_of(error)}",
                "If an index of yours does not fit the new table, drop it and swap again.",
            ) from error

    def discard(self, build: str) -> None:
        writer = digest(self.context.pipeline, self.context.name, build)
        with self._setting_up() as connection:
            for name in _tables_of(connection, "new", build) + _tables_of(connection, "old", build):
                keyless.forget(connection, name)
                dialects.run(connection, "DROP TABLE {}", name)
            connection.execute(batches.delete().where(batches.c.writer == writer))
            connection.execute(places.delete().where(places.c.writer == writer))


def _beside(table: str, role: str, build: str) -> str:
    start = table.encode()[:30].decode(errors="ignore")
    return f"adpipe_{role}_{build}_{start}_{digest(table) % 2**32:08x}"


def _tables_of(connection: sa.Connection, role: str, build: str) -> list[str]:
    names = sa.inspect(connection).get_table_names()
    return [name for name in names if name.startswith(f"adpipe_{role}_{build}_")]
