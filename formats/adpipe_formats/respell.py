"""What both formats share: adpipe's JSON forms of values, turned into another tool's.

A format starts from a message's finished body, because its handler may have changed the dict since.
A field is converted if it has the name of a column and the form of that column's type. Whatever
else a handler put there is left as it is.
"""

import re
from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from typing import Any

from adpipe import Message
from adpipe.plugin import Column, Table

#: Raises ValueError or TypeError for a value that is not in the form of its column's type.
Spelling = Callable[[Column, Any], Any]

DECIMAL = re.compile(r"-?(?:0|[1-9][0-9]*)(?:\.([0-9]+))?")
MOMENT = re.compile(r"(\d{4}-\d\d-\d\d)[T ](\d\d:\d\d:\d\d)(?:\.(\d{1,6}))?Z?")
TIME = re.compile(r"(-?)(\d+):(\d\d):(\d\d)(?:\.(\d{1,6}))?")


def parts(pattern: re.Pattern[str], value: Any) -> tuple[str, ...]:
    if not (found := pattern.fullmatch(value)):
        raise ValueError("the value has another form")
    return found.groups("")


def fraction(column: Column, digits: str) -> str:
    """A fraction of a second, with as many digits as the column declares."""
    return f".{digits.ljust(6, '0')[: column.scale]}" if column.scale else ""


def names(message: Message) -> tuple[str | None, str]:
    """The database and the table that a message's topic stands for."""
    schema = message.event.schema
    if message.topic == schema.name:
        return schema.database, schema.short_name
    database, dot, table = message.topic.partition(".")
    return (database, table) if dot else (schema.database, message.topic)


class Respeller:
    def __init__(self, by_kind: Mapping[str, Spelling]) -> None:
        @lru_cache(maxsize=1024)
        def plan(table: Table) -> list[tuple[str, Callable[[Any], Any]]]:
            return [
                (c.name, partial(by_kind[c.kind], c)) for c in table.columns if c.kind in by_kind
            ]

        self._plan = plan
        self._table = Table("")
        self._spellings = plan(self._table)

    def __call__(self, table: Table, values: Any) -> Any:
        """Converts `values` in place, if it is a row."""
        if table is not self._table:  # hashing a table costs as much as converting a row
            self._table, self._spellings = table, self._plan(table)
        if isinstance(values, dict):
            for name, spell in self._spellings:
                if (value := values.get(name)) is not None:
                    try:
                        values[name] = spell(value)
                    except (ValueError, TypeError):
                        continue
        return values
