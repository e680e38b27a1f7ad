"""Well-known binary, as MySQL writes it, read into well-known text or a point."""

import base64
import struct
from decimal import Decimal
from typing import Any

_NAMES = {
    1: "POINT", 2: "LINESTRING", 3: "POLYGON", 4: "MULTIPOINT", 5: "MULTILINESTRING",
    6: "MULTIPOLYGON", 7: "GEOMETRYCOLLECTION",
}  # fmt: skip


class Shape:
    """Reads a geometry in its JSON form. Raises ValueError if that is not what it is given."""

    def __init__(self, value: Any) -> None:
        if not isinstance(value, dict) or value.keys() != {"srid", "wkb"}:
            raise ValueError("this is not a geometry")
        self._data = base64.b64decode(value["wkb"], validate=True)
        self._at = 0
        self._order = "<"

    def point(self) -> tuple[float, ...]:
        if self._name() != "POINT":
            raise ValueError("this is not a point")
        return self._take("dd")

    def text(self) -> str:
        name = self._name()
        return f"{name} {self._body(name)}"

    def _name(self) -> str:
        self._order = "<" if self._take("B")[0] else ">"
        if (name := _NAMES.get(self._take("I")[0])) is None:
            raise ValueError("this is no known shape")
        return name

    def _body(self, name: str) -> str:
        if name == "POINT":
            return f"({self._pair()})"
        part = {
            "LINESTRING": self._pair,
            "POLYGON": lambda: self._body("LINESTRING"),
            "GEOMETRYCOLLECTION": self.text,
        }.get(name, lambda: self._body(self._name()))
        members = [part() for _ in range(self._take("I")[0])]
        return f"({', '.join(members)})" if members else "EMPTY"

    def _pair(self) -> str:
        return " ".join(format(Decimal(repr(n)), "f").removesuffix(".0") for n in self._take("dd"))

    def _take(self, layout: str) -> tuple[Any, ...]:
        try:
            values = struct.unpack_from(self._order + layout, self._data, self._at)
        except struct.error as error:
            raise ValueError("the shape ends too soon") from error
        self._at += struct.calcsize(self._order + layout)
        return values
