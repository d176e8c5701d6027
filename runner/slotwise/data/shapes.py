"""Finds a type that holds every value of a column, in the notation of duckdb's json_transform.

duckdb's own guess looks at a sample, turns text into dates and gives null columns no usable type.
What has no common type is MIXED. As text, that keeps strings as they are, and the rest as JSON.
"""

import math
from array import array
from collections.abc import Mapping
from typing import Any

import msgspec

from slotwise.data.rows import decode_columns

# None, while only nulls were seen; a type's name; [the items' shape]; or {field: shape}.
Shape = Any

TEXT = "VARCHAR"
MIXED = "JSON"
_MAX_FIELDS = 200  # beyond this, the keys are data
_MAX_DEPTH = 20
_VECTOR_BYTES = 256
_VECTORS = (None, ["FLOAT"], ["DOUBLE"])
_EXACT = "an integer that a double holds too"
_NUMBERS = {frozenset({_EXACT, other}): other for other in ("BIGINT", "DOUBLE")}

_values = msgspec.json.Decoder(float_hook=float).decode  # the hook lets 1e400 through
_floats = msgspec.json.Decoder(list[float]).decode


class Shapes:
    """Of the columns of some JSON lines. The values of `declared` columns are not looked at."""

    def __init__(self, declared: Mapping[str, Shape] = {}) -> None:
        self._declared = declared
        self._columns: dict[str, Shape] = {}
        self.rows = self.size_bytes = self.longest_bytes = 0
        # The names of nested fields that some object lacks, and of those that are null in one.
        self._lacked, self._null = set[str](), set[str]()

    def add(self, line: bytes) -> None:
        self.rows, self.size_bytes = self.rows + 1, self.size_bytes + len(line)
        self.longest_bytes = max(self.longest_bytes, len(line))
        for name, raw in decode_columns(line).items():
            shape = self._columns.get(name)
            if name in self._declared:
                pass
            elif len(raw) > _VECTOR_BYTES and shape in _VECTORS and (kind := _item_kind(raw)):
                shape = shape if shape == ["DOUBLE"] else [kind]
            elif (value := _values(raw)) is not None:
                shape = self._widened(["DOUBLE"] if shape == ["FLOAT"] else shape, value, 0)
            self._columns[name] = shape

    def settled(self, mixed: str) -> dict[str, Shape]:
        """`mixed` is the type for values that have none in common: TEXT or MIXED."""
        found = {name: _settled(shape, mixed) for name, shape in self._columns.items()}
        return found | dict(self._declared)

    @property
    def optional_fields(self) -> set[str]:
        """A null under one of these names only stands for a nested field that was not there."""
        return self._lacked - self._null

    def _widened(self, shape: Shape, value: object, depth: int) -> Shape:
        if value is None or shape == MIXED:
            return shape
        if depth == _MAX_DEPTH:
            return MIXED
        if isinstance(value, list) and isinstance(
            shape := [None] if shape is None else shape, list
        ):
            for item in value:
                shape[0] = self._widened(shape[0], item, depth + 1)
            return shape
        if isinstance(value, dict) and (shape is None or isinstance(shape, dict)):
            if shape is None:
                shape = {}
            elif shape.keys() != value.keys():
                self._lacked |= shape.keys() ^ value.keys()
            for name, item in value.items():
                if item is None:
                    self._null.add(name)
                shape[name] = self._widened(shape.get(name), item, depth + 1)
            return shape if len(shape) <= _MAX_FIELDS else MIXED
        kind = _kind(value)
        if shape in (None, kind):
            return kind
        return _NUMBERS.get(frozenset({shape, kind}), MIXED) if isinstance(shape, str) else MIXED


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


def _settled(shape: Shape, mixed: str) -> Shape:
    if isinstance(shape, list):
        return [_settled(shape[0], mixed)]
    if isinstance(shape, dict):
        # duckdb has no empty struct, no empty name, and no names that differ in case only.
        usable = shape and len({name.lower() for name in shape if name}) == len(shape)
        return {name: _settled(each, mixed) for name, each in shape.items()} if usable else mixed
    return {_EXACT: "BIGINT", MIXED: mixed, None: TEXT}.get(shape, shape)


def _kind(value: object) -> str:
    if isinstance(value, str):
        return TEXT
    if isinstance(value, bool):
        return "BOOLEAN"
    if isinstance(value, int) and -(2**63) <= value < 2**63:
        return _EXACT if abs(value) <= 2**53 else "BIGINT"
    return "DOUBLE" if isinstance(value, float) and math.isfinite(value) else MIXED
