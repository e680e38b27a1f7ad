"""Document ids. An id depends on the key alone, and different keys never share one.

A key that is already legal stays readable: `7`, `a3f1-09`, or `7-12` for two columns. Any other
gets a form that starts with `_`, which no readable id does.
"""

import base64
import hashlib
import re
from collections.abc import Callable, Mapping
from string import Formatter
from typing import Any

import msgspec

Key = Mapping[str, Any]

_LONGEST = 500  # bytes; the engines allow 511 and 512
_is_integer = re.compile(r"-?\d+", re.ASCII).fullmatch
_is_object_id = re.compile(r"[0-9a-f]{24}").fullmatch
_is_word = re.compile(r"[A-Za-z0-9]+").fullmatch
_canonical = msgspec.json.Encoder(order="sorted").encode


class Unplaceable(Exception):
    """No document can be made of a message; the text says why."""


def parse_template(text: str) -> list[tuple[str, str | None]]:
    """The literal text and the field after it, for each part of an `id` setting."""
    parts = list(Formatter().parse(text if "{" in text else f"{{{text}}}"))
    fields = [field for _, field, _, _ in parts if field is not None]
    if any(spec or conversion for _, _, spec, conversion in parts) or not all(fields):
        raise ValueError("`id` takes plain names in braces, such as {topic}-{id}")
    if not set(fields) - {"topic"}:
        raise ValueError("`id` must name a column of the key")
    return [(literal, field) for literal, field, _, _ in parts]


class Ids:
    """Makes ids for an engine that allows the characters of the regex class `alphabet`."""

    def __init__(self, alphabet: str) -> None:
        self._is_legal = re.compile(f"(?!_){alphabet}+").fullmatch
        self._odd_in_topic = re.compile(f"[_-]|(?!{alphabet}).", re.DOTALL)

    def of_key(self, key: Key) -> str:
        if len(key) == 1:
            ((name, value),) = key.items()
            if type(value) is int:
                return str(value)
            text = _readable(name, value)
            return _fitted(text if text and self._is_legal(text) else _opaque([value]))
        names = sorted(key)
        words = [_readable(name, key[name]) or "" for name in names]
        if words and all(map(_is_word, words)):
            return _fitted("-".join(words))
        return _fitted(_opaque([key[name] for name in names]))

    def with_topic(self, topic: str) -> Callable[[Key], str]:
        """For an index that several topics share."""
        prefix = self._odd_in_topic.sub(lambda odd: f"_{ord(odd[0]):x}_", topic)
        return lambda key: _fitted(f"{prefix}-{self.of_key(key)}")

    def from_template(self, template: str, topic: str) -> Callable[[Key], str]:
        parts = parse_template(template)
        columns = {field for _, field in parts if field}

        def make(key: Key) -> str:
            values = {"topic": topic, **key}
            if not key.keys() <= columns <= values.keys():
                raise Unplaceable(
                    f"`id: {template}` must name each column of the key ({', '.join(key)}) "
                    "and no other"
                )
            texts = [literal + (_text(values[field]) if field else "") for literal, field in parts]
            text = "".join(texts)
            return _fitted(text if self._is_legal(text) else _opaque(texts))

        return make


def _readable(name: str, value: Any) -> str | None:
    """`value` as text, unless a value of another type has a better claim to that text."""
    if type(value) is int:
        return str(value)
    if type(value) is str:
        return None if _is_integer(value) or (name == "_id" and _is_object_id(value)) else value
    if name == "_id" and type(value) is dict and value.keys() == {"$oid"}:
        return str(value["$oid"])
    return None


def _text(value: Any) -> str:
    if isinstance(value, str):
        return value
    return _readable("_id", value) or _canonical(value).decode()


def _opaque(values: list[Any]) -> str:
    return "_" + base64.urlsafe_b64encode(_canonical(values)).decode().rstrip("=")


def _fitted(text: str) -> str:
    spelled = text.encode()
    return text if len(spelled) <= _LONGEST else "__" + hashlib.sha256(spelled).hexdigest()
