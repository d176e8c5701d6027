"""The one constraint of a request, from whichever field holds it."""

from collections.abc import Mapping
from typing import Any

import msgspec

from slotwise.api.refusals import refusal
from slotwise_protocol.request import Constraint, JsonSchema, OneOf, Regex

# An object, or its JSON text. `false` and "" are what clients send for none.
Schema = dict[str, Any] | str | bool | None
JSON_MODE = JsonSchema('{"type":"object"}')


def json_text(value: object, field: str) -> str:
    """Keeps the order of properties, which is the order that the model writes them in."""
    try:
        return value if isinstance(value, str) else msgspec.json.encode(value).decode()
    except RecursionError:
        raise refusal(field, "it is nested too deeply") from None


def schema(value: Schema, field: str) -> JsonSchema | None:
    return None if value in (None, False, "") else JsonSchema(json_text(value, field))


def regex(pattern: str | None) -> Regex | None:
    return Regex(pattern) if pattern else None


def one_of(choices: list[str] | None) -> OneOf | None:
    return OneOf(tuple(choices)) if choices else None


def at_temperature(constraint: Constraint | None, asked: float | None) -> Constraint | None:
    """The likeliest choice wins unless the request itself gives a temperature."""
    if isinstance(constraint, OneOf):
        return msgspec.structs.replace(constraint, likeliest=asked is None)
    return constraint


def only_one(candidates: Mapping[str, Constraint | None]) -> tuple[str, Constraint | None]:
    """The constraint, if any, and the field that it came in."""
    given = [(field, each) for field, each in candidates.items() if each is not None]
    if len(given) > 1:
        raise refusal(given[1][0], f"it cannot be used with {given[0][0]}: give one constraint")
    return given[0] if given else ("constraint", None)
