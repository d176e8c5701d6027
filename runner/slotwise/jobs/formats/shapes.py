"""Finds a type that holds every value of a column, in the notation of duckdb's json_transform.

duckdb's own guess looks at a sample, turns text into dates and gives null columns no usable type.
What has no common type becomes text: strings as they are, and the rest as JSON.
"""

import math
from typing import Any

# None, while only nulls were seen; a type's name; [the items' shape]; or {field: shape}.
Shape = Any

TEXT = "VARCHAR"
_MAX_FIELDS = 200  # beyond this, the keys are data
_MAX_DEPTH = 20
_EXACT = "an integer that a double holds too"
_NUMBERS = {frozenset({_EXACT, other}): other for other in ("BIGINT", "DOUBLE")}


def widened(shape: Shape, value: object, depth: int = 0) -> Shape:
    if value is None or shape == TEXT:
        return shape
    if depth == _MAX_DEPTH:
        return TEXT
    if isinstance(value, list) and isinstance(shape := [None] if shape is None else shape, list):
        for item in value:
            shape[0] = widened(shape[0], item, depth + 1)
        return shape
    if isinstance(value, dict) and isinstance(shape := {} if shape is None else shape, dict):
        for name, item in value.items():
            shape[name] = widened(shape.get(name), item, depth + 1)
        return shape if len(shape) <= _MAX_FIELDS else TEXT
    kind = _kind(value)
    if shape in (None, kind):
        return kind
    return _NUMBERS.get(frozenset({shape, kind}), TEXT) if isinstance(shape, str) else TEXT


def settled(shape: Shape) -> Shape:
    if isinstance(shape, list):
        return [settled(shape[0])]
    if isinstance(shape, dict):
        # duckdb has no empty struct, no empty name, and no names that differ in case only.
        usable = shape and len({name.lower() for name in shape if name}) == len(shape)
        return {name: settled(each) for name, each in shape.items()} if usable else TEXT
    return "BIGINT" if shape == _EXACT else shape or TEXT


def _kind(value: object) -> str:
    if isinstance(value, bool):
        return "BOOLEAN"
    if isinstance(value, int) and -(2**63) <= value < 2**63:
        return _EXACT if abs(value) <= 2**53 else "BIGINT"
    return "DOUBLE" if isinstance(value, float) and math.isfinite(value) else TEXT
