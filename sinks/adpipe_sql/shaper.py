"""Creates tables, adds columns and changes their types, until the rows at hand fit.

A type changes only to one that holds every value of the column, stored or new. Each step is a
transaction of its own, and leaves a table that can be used as it is.
"""

import logging
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import sqlalchemy as sa

from adpipe.plugin import Patterns, Row, Table
from adpipe_sql import keyless
from adpipe_sql.base import Unfit, digest
from adpipe_sql.dialects import column_types, declaration, replace_column, run
from adpipe_sql.names import Names
from adpipe_sql.settings import SqlSettings
from adpipe_sql.table import CONTENT, HIDDEN, SEQ, CopyTable
from adpipe_sql.values import ColumnType, Kind, natural_kind

log = logging.getLogger(__name__)

_SPARE = "_adpipe_spare"
_MYSQL_KEY_CHARACTERS = 768


class Shaper:
    """Fits one topic's table to one batch. `table` is that table as it now is."""

    def __init__(
        self,
        topic: str,
        table: CopyTable,
        schema: Table,
        settings: SqlSettings,
        names: Names,
        transaction: Callable[[], AbstractContextManager[sa.Connection]],
    ) -> None:
        self.table = table
        self._topic = topic
        self._schema = schema
        self._settings = settings
        self._names = names
        self._transaction = transaction

    def fit_key(self, keys: Sequence[Row], rows: Sequence[Row]) -> None:
        """Have a table for rows with these keys; no keys at all are for rows without."""
        table = self.table
        if table.exists and (all(map(table.can_hold, keys)) if keys else table.keyless):
            return
        types = self._key_types(keys)
        columns = {column: None for row in rows for column in row if column not in types}
        others = {column: self._choose(column, rows) for column in columns}
        if table.exists:
            with self._transaction() as connection:
                if not table.is_empty(connection):
                    raise Unfit(
                        f"its key does not fit the key of {table.name} ({', '.join(table.key)}); "
                        "drop that table and run `adpipe backfill`"
                    )
                run(connection, "DROP TABLE {}", table.name)
        self.create(types, others)

    def create(self, key: dict[str, ColumnType], others: dict[str, ColumnType]) -> None:
        name, integer = self.table.name, ColumnType("integer", self.table.dialect)
        names = self._claim([*key, *others]) | HIDDEN
        types = key | others if key else others | {CONTENT: integer, SEQ: integer}
        primary = list(key) or [SEQ]
        with self._transaction() as connection:
            keyless.forget(connection, name)
            parts = [f"{{}} {declaration(connection, types[c], c in primary)}" for c in types]
            parts.append(f"PRIMARY KEY ({', '.join(['{}'] * len(primary))})")
            options = ""
            if self.table.dialect == "mysql":
                parts += [] if key else [f"KEY ({HIDDEN[CONTENT]})"]
                options = "ENGINE=InnoDB ROW_FORMAT=DYNAMIC"
            statement = f"CREATE TABLE {{}} ({', '.join(parts)}) {options}"
            run(connection, statement, name, *(names[column] for column in [*types, *primary]))
            if not key and self.table.dialect != "mysql":
                index = f"adpipe_content_{digest(name) % 2**64:x}"
                run(connection, "CREATE INDEX {} ON {} ({})", index, name, HIDDEN[CONTENT])
        self._reload()

    def fit_columns(self, rows: Sequence[Row]) -> None:
        columns = {column: None for row in rows for column in row}
        if new := {c: self._choose(c, rows) for c in columns if c not in self.table.types}:
            names = self._claim(list(new))
            with self._transaction() as connection:
                for column, type in new.items():
                    self._add(connection, names[column], type)
            self._reload()
        try:
            self.table.parameters(rows, list(columns))
        except Unfit:
            for column in columns:
                if not all(self.table.types[column].holds(row.get(column)) for row in rows):
                    self._retype(column, rows)

    def _key_types(self, keys: Sequence[Row]) -> dict[str, ColumnType]:
        if any(key.keys() != keys[0].keys() or None in key.values() for key in keys):
            raise Unfit("its key has a null")  # alone, a message has no other way to get here
        types = {column: self._choose(column, keys) for column in (keys[0] if keys else ())}
        long = [column for column in types if types[column].kind in ("text", "binary", "json")]
        for column in long if self.table.dialect == "mysql" else ():
            room = _MYSQL_KEY_CHARACTERS - 8 * (len(types) - len(long))
            types[column] = replace(types[column], length=room // len(long))
            for key in keys:
                self._store(column, types[column], key[column])
        return types

    def _choose(self, column: str, rows: Sequence[Row]) -> ColumnType:
        return self._candidates(column, rows)[0]

    def _candidates(self, column: str, rows: Sequence[Row]) -> list[ColumnType]:
        """The types that hold the column's values in `rows`, the most fitting first."""
        values = [row[column] for row in rows if row.get(column) is not None]
        declared = next((each for each in self._schema.columns if each.name == column), None)
        name, given = f"{self._topic}.{column}", self._settings.columns
        forced = next((given[glob] for glob in given if name in Patterns([glob])), None)
        kinds: list[Kind] = [forced or natural_kind(value, declared) for value in values or [None]]
        scales = [
            len(str(value).partition(".")[2])
            for kind, value in zip(kinds, values, strict=False)
            if kind == "decimal"
        ]
        scale = min(30, max([(declared and declared.scale) or 0, *scales]))
        types = {
            kind: ColumnType(kind, self.table.dialect, scale)
            for kind in (kinds if forced else [*kinds, "text", "json"])
        }
        # One odd value must not cost a column its type: a zero date stays a date, or is refused.
        for kind, value in zip(kinds, values, strict=False):
            self._store(column, types[kind], value)
        return [type for type in types.values() if all(map(type.holds, values))]

    def _store(self, column: str, type: ColumnType, value: Any) -> None:
        try:
            type.store(value)
        except Unfit as error:
            wider = "json" if type.kind == "text" else "text"
            cure = f'give it another type with `columns: {{"{self._topic}.{column}": {wider}}}`'
            reason = f"the value of `{column}` {error}"
            raise Unfit(reason if type.length else f"{reason}; {cure}") from None

    def _retype(self, column: str, rows: Sequence[Row]) -> None:
        table, before = self.table, self.table.types[column]
        candidates = self._candidates(column, rows)
        with self._transaction() as connection:
            for page in table.pages(connection, column):
                candidates = [t for t in candidates if all(t.holds(row[column]) for row in page)]
            if not candidates:
                raise Unfit(f"the type chosen for `{column}` cannot hold the values that it has")
            if _SPARE in column_types(connection, table.name):  # MySQL crashed halfway
                run(connection, "ALTER TABLE {} DROP COLUMN {}", table.name, _SPARE)
            self._add(connection, _SPARE, candidates[0])
            names = {each: table.names[each] for each in table.key} | {column: _SPARE}
            spare = CopyTable(connection, table.name, names)
            for page in table.pages(connection, column):
                spare.update(connection, page, column)
            replace_column(connection, table.name, table.names[column], _SPARE)
        log.warning(
            "The column %s of %s went from %s to %s to hold a new value, and lost any index.",
            table.names[column], table.name, before.kind, candidates[0].kind,
        )  # fmt: skip
        self._reload()

    def _add(self, connection: sa.Connection, name: str, type: ColumnType) -> None:
        statement = "ALTER TABLE {} ADD COLUMN {} " + declaration(connection, type)
        run(connection, statement, self.table.name, name)

    def _claim(self, columns: Sequence[str]) -> dict[str, str]:
        with self._transaction() as connection:
            return self._names.claim(connection, self._topic, columns).columns

    def _reload(self) -> None:
        with self._transaction() as connection:
            columns = self._names.find(connection, self._topic).columns
            self.table = CopyTable(connection, self.table.name, columns)
