"""Finds a type that holds every value of a column, in the notation of duckdb's json_transform.

duckdb's own guess looks at a sample, turns text into dates and gives null columns no usable type.
What has no common type is JSON. A type is found in one of two ways:

- Exact, for a file. Objects with unlike keys are JSON, since a struct would give each the keys of
  all the others. An object inside another is a document, such as a tool's schema or arguments, in
  which the order of keys and 2 against 2.0 matter too.
- Loose, for a query, which can then take `messages[-1].content` of any chat. See originals.py.
"""

import math
from array import array
from collections.abc import Collection, Mapping
from itertools import combinations
from typing import Any

import msgspec

from slotwise.data.json_rows import INFINITY
from slotwise.data.rows import decode_columns, decode_value

# None, while only nulls were seen; a type's name; [the items' shape]; or {field: shape}.
Shape = Any

TEXT = "VARCHAR"
JSON = "JSON"
NUMBER = "whole numbers and fractions"
_MAX_FIELDS = 200  # beyond this, the keys are data
_MAX_DEPTH = 20
_QUOTE = ord('"')
_VECTOR_BYTES = 256
_VECTORS = (None, ["FLOAT"], ["DOUBLE"])
_SMALL = "an integer that a double holds too"
_NUMBERS = {
    frozenset({_SMALL, "BIGINT"}): "BIGINT",
    **{frozenset(pair): NUMBER for pair in combinations((_SMALL, "DOUBLE", NUMBER), 2)},
}

_floats = msgspec.json.Decoder(list[float]).decode


class Fields(dict[str, Shape]):
    """The shape of objects."""

    are_alike = True


class Shapes:
    """Of the columns of some JSON lines. The values of `declared` columns are not looked at."""

    def __init__(self, declared: Mapping[str, Shape] = {}) -> None:
        self._declared, self._line = declared, b""
        self.columns: dict[str, Shape] = {}
        self.rows = self.size_bytes = self.longest_bytes = 0
        self.absent, self._null = set[str](), set[str]()  # columns that are so in some row

    def add(self, line: bytes, cells: Mapping[str, msgspec.Raw] | None = None) -> None:
        """`cells` are the line's, from a caller that has them."""
        self._line, cells, columns = line, cells or decode_columns(line), self.columns
        if self.rows and cells.keys() != columns.keys():
            self.absent |= cells.keys() ^ columns.keys()
        self.counted(line)
        for name, raw in cells.items():
            shape = columns.get(name)
            if name in self._declared or (shape is TEXT and memoryview(raw)[0] == _QUOTE):
                pass
            elif len(raw) > _VECTOR_BYTES and shape in _VECTORS and (kind := _item_kind(raw)):
                shape = shape if shape == ["DOUBLE"] else [kind]
            elif (value := decode_value(raw)) is None:
                self._null.add(name)
            elif type(value) is float and shape == "DOUBLE" and math.isfinite(value):
                pass
            elif shape is not _SMALL or type(value) is not int or abs(value) > 2**53:
                shape = self._widened(["DOUBLE"] if shape == ["FLOAT"] else shape, value, 0, False)
            columns[name] = shape

    def counted(self, line: bytes) -> bytes:
        """Enough for a line whose columns are all declared."""
        self.rows, self.size_bytes = self.rows + 1, self.size_bytes + len(line)
        if len(line) > self.longest_bytes:
            self.longest_bytes = len(line)
        return line

    def types(self, exact: bool) -> dict[str, Shape]:
        found = {name: _settled(shape, exact, 0) for name, shape in self.columns.items()}
        return found | dict(self._declared)

    @property
    def never_null(self) -> Collection[str]:
        """The columns that some rows lack, and that are null in none."""
        return self.absent - self._null

    def _widened(self, shape: Shape, value: object, depth: int, in_object: bool) -> Shape:
        if value is None or shape is JSON or (shape is TEXT and type(value) is str):
            return shape
        if depth == _MAX_DEPTH:
            return JSON
        if isinstance(value, list):
            if isinstance(shape := [None] if shape is None else shape, list):
                for item in value:
                    shape[0] = self._widened(shape[0], item, depth + 1, in_object)
                return shape
        elif isinstance(value, dict) and (shape is None or isinstance(shape, Fields)):
            if shape is None:
                shape = Fields()
            elif list(shape) != list(value) if in_object else shape.keys() != value.keys():
                shape.are_alike = False
            for name, item in value.items():
                if (known := shape.get(name)) is not TEXT or type(item) is not str:
                    shape[name] = self._widened(known, item, depth + 1, True)
            return shape if len(shape) <= _MAX_FIELDS else JSON
        kind = self._kind(value)
        if shape in (None, kind):
            return kind
        return _NUMBERS.get(frozenset({shape, kind}), JSON) if isinstance(shape, str) else JSON

    def _kind(self, value: object) -> str:
        if isinstance(value, str):
            return TEXT
        if isinstance(value, bool):
            return "BOOLEAN"
        if isinstance(value, int) and -(2**63) <= value < 2**63:
            return _SMALL if abs(value) <= 2**53 else "BIGINT"
        if isinstance(value, float) and (math.isfinite(value) or INFINITY.encode() in self._line):
            return "DOUBLE"
        return JSON


def has_json(shape: Shape) -> bool:
    if isinstance(shape, list | dict):
        return any(map(has_json, shape.values() if isinstance(shape, dict) else shape))
    return bool(shape == JSON)


def are_distinct(names: Collection[str]) -> bool:
    """duckdb has no empty name, and no names that differ in case only."""
    return len({name.lower() for name in names if name}) == len(names)


def _item_kind(raw: msgspec.Raw) -> str | None:
    """For a list of fractions: spares it the walk over its items, and keeps a float32 a float32."""
    try:
        items = _floats(raw)
    except msgspec.DecodeError:
        return None
    if b"." not in bytes(raw) or math.hypot(*items) >= 2**53:
        return None
    # Short numbers such as 0.5 fit a float32 by chance, and the next file's may not.
    is_single = len(raw) > 16 * len(items) and array("f", items).tolist() == items
    return "FLOAT" if is_single else "DOUBLE"


def _settled(shape: Shape, exact: bool, objects: int) -> Shape:
    """`objects` is how many stand around the value."""
    if isinstance(shape, list):
        return [_settled(shape[0], exact, objects)]
    if isinstance(shape, Fields):
        if not shape or not are_distinct(shape) or (exact and not shape.are_alike):
            return JSON
        return {name: _settled(each, exact, objects + 1) for name, each in shape.items()}
    if shape == NUMBER:
        return JSON if exact and objects > 1 else "DOUBLE"
    return {_SMALL: "BIGINT", None: TEXT}.get(shape, shape)
