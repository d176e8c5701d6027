"""Keeps bounds and constants to what llguidance reads and writes exactly."""

from collections.abc import Iterable, Iterator
from decimal import ROUND_FLOOR, Context, Decimal

from slotwise.text.schema.strings import CONTROL_CHARACTER
from slotwise.text.schema.tree import Schema, Unenforceable, assertions

# Each range takes a millisecond to compile, and a thousand overflow the lexer.
MAX_DEFAULT_RANGES = 200

# llguidance holds numbers as doubles.
_LARGEST = 2**53 - 1
_SAFE_DIGITS = Context(prec=13)
# It may misread a fraction of more than 15 digits or 22 decimal places.
_READ_DIGITS = Context(prec=15, rounding=ROUND_FLOOR, Emin=-8)


def has_few_numbers(texts: Iterable[str]) -> bool:
    """Whether one grammar for these schemas has room for a range on every number."""
    count = sum(text.count('"number"') + text.count('"integer"') for text in texts)
    return count <= MAX_DEFAULT_RANGES


def bound_numbers(node: Schema, ranged: bool) -> None:
    # Multiplied by `sign`, a minimum is handled as a maximum.
    for name, sign in ("Minimum", -1), ("Maximum", 1):
        keys = name.lower(), f"exclusive{name}"
        if ranged and _is_open_number(node) and node.keys().isdisjoint(keys):
            node[name.lower()] = sign * _LARGEST
        for key in keys:
            if type(node.get(key)) not in (int, float):
                continue
            if sign * node[key] < -_LARGEST:
                raise Unenforceable(f"{key} is beyond ±2^53")
            node[key] = bound = sign * _rounded_down(min(sign * node[key], _LARGEST))
            exclusive = key != name.lower() or node.get(f"exclusive{name}") is True
            if exclusive and node.get("type") != "integer":
                node[key] = sign * _just_under(sign * bound)


def is_unbounded(node: Schema) -> bool:
    """Whether a number has no limits but those that `bound_numbers` gives to all."""
    limits = {key: node[key] for key in assertions(node) - {"type"}}
    return limits == {"minimum": -_LARGEST, "maximum": _LARGEST}


def check_constants(node: Schema) -> None:
    for key in "const", "enum", "multipleOf":
        for value in _leaves(node.get(key)):
            if isinstance(value, str) and (control := CONTROL_CHARACTER.search(value)):
                raise Unenforceable(f"{key} has the control character U+{ord(control[0]):04X}")
            if isinstance(value, int | float) and abs(value) > _LARGEST:
                raise Unenforceable(f"{key} has a number beyond ±2^53")
            if isinstance(value, float) and _rounded_down(value) != value:
                raise Unenforceable(f"{key} has {value}, with over 15 digits or 22 decimal places")


def _is_open_number(node: Schema) -> bool:
    kinds = node["type"] if isinstance(node.get("type"), list) else [node.get("type")]
    numeric = "number" in kinds or "integer" in kinds
    return numeric and node.keys().isdisjoint(("const", "enum", "$ref"))


def _rounded_down(number: float) -> float:
    """Rounds down to what llguidance reads exactly."""
    if isinstance(number, int):
        return number
    return float(_READ_DIGITS.create_decimal(str(number)))


def _just_under(bound: float) -> float:
    """0.99999999999999999 is parsed as 1, and llguidance lets 0 pass an exclusive bound of 0."""
    return float(_SAFE_DIGITS.next_minus(Decimal(str(bound)))) if bound else -1e-13


def _leaves(value: object) -> Iterator[object]:
    if isinstance(value, dict | list):
        for part in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from _leaves(part)
    else:
        yield value
