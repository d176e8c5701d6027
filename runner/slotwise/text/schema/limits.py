"""Reads a schema, and refuses one that would take too long to compile."""

import msgspec

from slotwise.text.schema.tree import Schema, Unenforceable

MAX_BYTES = 256 << 10
MAX_DEPTH = 64
MAX_VALUES = 20_000
# Compiling takes time quadratic in these.
MAX_PROPERTIES = 1_000
MAX_PATTERN_PROPERTIES = 32


def parsed(text: str) -> Schema:
    if len(text.encode()) > MAX_BYTES:
        raise Unenforceable(f"the schema is over the limit of {MAX_BYTES:,} bytes")
    try:
        schema = msgspec.json.decode(text)
        _check_extent(schema)
    except msgspec.DecodeError as error:
        raise Unenforceable(f"the schema cannot be read: {error}") from None
    except RecursionError:
        raise _too_deep() from None
    if schema is True:
        return {}
    if not isinstance(schema, dict):
        raise Unenforceable("the schema must be a JSON object")
    return schema


def check_counts(nodes: list[Schema]) -> None:
    keys = sum(len({*node.get("properties", ()), *node.get("required", ())}) for node in nodes)
    keys += sum(_count_keys([node.get("const"), node.get("enum")]) for node in nodes)
    if keys > MAX_PROPERTIES:
        raise Unenforceable(f"the schema has more than {MAX_PROPERTIES:,} properties")
    if sum(len(node.get("patternProperties", ())) for node in nodes) > MAX_PATTERN_PROPERTIES:
        raise Unenforceable(f"the schema has more than {MAX_PATTERN_PROPERTIES} patternProperties")


def _check_extent(value: object) -> None:
    level, count = [value], 0
    for _ in range(MAX_DEPTH + 1):
        inner = (list(each.values()) if isinstance(each, dict) else each for each in level)
        level = [child for each in inner if isinstance(each, list) for child in each]
        if (count := count + len(level)) > MAX_VALUES:
            raise Unenforceable(f"the schema holds more than {MAX_VALUES:,} values")
    if level:
        raise _too_deep()


def _count_keys(value: object) -> int:
    if isinstance(value, dict):
        return len(value) + _count_keys(list(value.values()))
    return sum(map(_count_keys, value)) if isinstance(value, list) else 0


def _too_deep() -> Unenforceable:
    return Unenforceable(f"the schema nests more than {MAX_DEPTH} levels deep")
