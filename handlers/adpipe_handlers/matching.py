"""Looks up many values at once, and tells which row answers which value.

The source decides what is equal: under MySQL's usual collations 'cafe' finds 'Café'.
"""

import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, TypeVar

from adpipe import Handler
from adpipe.plugin import AdpipeError, Row

T = TypeVar("T")
#: What some columns of a row hold.
Value = tuple[Any, ...]


def value_of(row: Mapping[str, Any], columns: Sequence[str]) -> Value | None:
    """None if a column is NULL, since such a row joins nothing."""
    value = tuple(map(row.get, columns))
    for column, part in zip(columns, value, strict=True):
        if part is None:
            return None
        if isinstance(part, list | dict):
            raise AdpipeError(f"Rows cannot be related by `{column}`: it holds a list or mapping.")
    return value


def batched(items: Iterable[T], size: int) -> Iterator[list[T]]:
    rest = iter(items)
    while batch := list(islice(rest, size)):
        yield batch


def matches(
    handler: Handler, table: str, columns: Sequence[str], values: Iterable[Value]
) -> Iterator[tuple[Value, Row]]:
    """Each row of `table` whose `columns` equal one of `values`, with that value; lazily."""
    # Values that the source may take for equal go in separate queries.
    rounds: list[dict[Value, Value]] = []
    for value in dict.fromkeys(values):
        folded = _fold(value)
        free = next((asked for asked in rounds if folded not in asked), None)
        if free is None:
            rounds.append(free := {})
        free[folded] = value
    for asked in rounds:
        strays, unanswered = False, dict(asked)
        for row in handler.lookup_many(table, columns, list(asked.values())):
            if owner := asked.get(folded := _fold(map(row.get, columns))):
                unanswered.pop(folded, None)
                yield owner, row
            else:
                strays = True
        if strays:
            # The source has an idea of equality that `_fold` lacks, so only it can tell the owners.
            for folded, value in asked.items():
                for row in handler.lookup_many(table, columns, [value]):
                    if _fold(map(row.get, columns)) != folded:
                        yield value, row
        elif 0 < len(unanswered) < len(asked) and not repr(list(asked)).isascii():
            # The row of 'Bjørn' may answer 'Bjorn' too, which shows only when that is asked apart.
            rounds.append(unanswered)


def _fold(value: Iterable[Any]) -> Value:
    return tuple([part if type(part) is int else _fold_part(part) for part in value])


def _fold_part(part: Any) -> Any:
    if isinstance(part, list | dict):
        return repr(part)
    if not isinstance(part, str):
        return part
    letters = unicodedata.normalize("NFKD", part.rstrip(" ").casefold())
    if letters.isascii():
        return letters
    return "".join(letter for letter in letters if not unicodedata.combining(letter))
