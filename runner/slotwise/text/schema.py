"""Rewrites a JSON Schema so that all that llguidance generates from it is valid, or refuses it.

A rewrite may narrow what is valid, and never widens it.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from decimal import ROUND_FLOOR, Context, Decimal
from typing import Any
from urllib.parse import unquote

import msgspec

from slotwise.text.pattern import UNSPELLABLE, spellable

MAX_BYTES = 256 << 10
MAX_DEPTH = 64
MAX_VALUES = 20_000
# Compiling takes time quadratic in these.
MAX_PROPERTIES = 1_000
MAX_PATTERN_PROPERTIES = 32
# Each range takes a millisecond to compile, and a thousand overflow the lexer.
MAX_DEFAULT_RANGES = 200

Schema = dict[str, Any]

# llguidance holds numbers as doubles.
_LARGEST = 2**53 - 1
_SURE_DIGITS = Context(prec=13)
# It may misread a fraction of more than 15 digits or 22 decimal places.
_READ_DIGITS = Context(prec=15, rounding=ROUND_FLOOR, Emin=-8)
_MAPS = ("properties", "patternProperties", "$defs", "definitions")
_CHILDREN = ("anyOf", "oneOf", "allOf", "prefixItems", "items", "additionalItems")
_OBJECT_KEYWORDS = {"properties", "required", "minProperties", "additionalProperties"}
_KEY_SOURCES = {*_OBJECT_KEYWORDS, "patternProperties", "$ref", "const", "enum", *_CHILDREN}

# llguidance's own dates allow the year 0 and any 29 February, and its times a 60th second.
DATE = (
    "[1-9][0-9]{3}-((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)"
    "|(0[13578]|1[02])-31)"
    "|([1-9][0-9](0[48]|[2468][048]|[13579][26])|([2468][048]|[13579][26])00)-02-29"
)
_HOUR = "([01][0-9]|2[0-3]):[0-5][0-9]"
CLOCK = rf"{_HOUR}:[0-5][0-9](\.[0-9]{{1,9}})?"
_TIME = f"{CLOCK}(Z|[+-]{_HOUR})"
# In its durations, a small model adds digits for ever.
_SPAN = "T(#H(#M(#S)?)?|#M(#S)?|#S)"
_DURATION = f"P((#Y(#M(#D)?)?|#M(#D)?|#D)({_SPAN})?|{_SPAN}|#W)".replace("#", "[0-9]{1,4}")
_PATTERNS = {"date": DATE, "time": _TIME, "date-time": f"({DATE})T{_TIME}", "duration": _DURATION}
_FORMATS = {
    **{name: name for name in ("email", "hostname", "ipv4", "ipv6", "uri", "uuid")},
    **dict.fromkeys(("uri-reference", "iri", "iri-reference"), "uri"),
    "idn-email": "email",
    "idn-hostname": "hostname",
}
_UNENFORCED_FORMATS = ("regex", "uri-template", "json-pointer", "relative-json-pointer")


class Unenforceable(Exception):
    """Its text names the keyword or the limit."""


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


def has_few_numbers(texts: Iterable[str]) -> bool:
    """Whether one grammar for these schemas has room for a range on every number."""
    count = sum(text.count('"number"') + text.count('"integer"') for text in texts)
    return count <= MAX_DEFAULT_RANGES


def narrow(root: Schema, ranged: bool) -> None:
    """`ranged` gives numbers the bounds that they lack."""
    nodes = _nodes(root)
    try:
        _check_counts(nodes)
        for node in nodes:
            _drop_idle(node)
            _check_constants(node)
            _bound(node, ranged)
            _settle_one_of(node, root)
        closing = not any(map(_combines, nodes))
        for node in nodes:
            _spell_patterns(node)
            _spell_format(node)
            _limit_keys(node, closing)
    except (TypeError, AttributeError):
        raise Unenforceable("a keyword of the schema has a value of the wrong type") from None


def close_if_bare(parameters: Schema) -> None:
    """A tool that says nothing of its arguments takes none."""
    if not any(parameters.get(key) for key in _KEY_SOURCES):
        parameters.setdefault("additionalProperties", False)


def references(root: Schema) -> list[str]:
    return [str(node["$ref"]) for node in _nodes(root) if "$ref" in node]


def _check_extent(value: object) -> None:
    level, count = [value], 0
    for _ in range(MAX_DEPTH + 1):
        inner = (list(each.values()) if isinstance(each, dict) else each for each in level)
        level = [child for each in inner if isinstance(each, list) for child in each]
        if (count := count + len(level)) > MAX_VALUES:
            raise Unenforceable(f"the schema holds more than {MAX_VALUES:,} values")
    if level:
        raise _too_deep()


def _check_counts(nodes: list[Schema]) -> None:
    keys = sum(len({*node.get("properties", ()), *node.get("required", ())}) for node in nodes)
    keys += sum(_count_keys([node.get("const"), node.get("enum")]) for node in nodes)
    if keys > MAX_PROPERTIES:
        raise Unenforceable(f"the schema has more than {MAX_PROPERTIES:,} properties")
    if sum(len(node.get("patternProperties", ())) for node in nodes) > MAX_PATTERN_PROPERTIES:
        raise Unenforceable(f"the schema has more than {MAX_PATTERN_PROPERTIES} patternProperties")


def _count_keys(value: object) -> int:
    if isinstance(value, dict):
        return len(value) + _count_keys(list(value.values()))
    return sum(map(_count_keys, value)) if isinstance(value, list) else 0


def _too_deep() -> Unenforceable:
    return Unenforceable(f"the schema nests more than {MAX_DEPTH} levels deep")


def _nodes(root: Schema) -> list[Schema]:
    """Every subschema, once. A property named like a keyword is not taken for one."""
    found: dict[int, Schema] = {}
    stack: list[object] = [root]
    while stack:
        node = stack.pop()
        if isinstance(node, list):
            stack += node
        elif isinstance(node, dict) and id(node) not in found:
            found[id(node)] = node
            stack += [node.get(key) for key in (*_CHILDREN, "additionalProperties")]
            stack += [list(node[key].values()) for key in _MAPS if isinstance(node.get(key), dict)]
            stack.append(_target(node, root))
    return list(found.values())


def _target(node: Schema, root: Schema) -> Any:
    """What a node's `$ref` points to, or else the node."""
    if "$ref" not in node:
        return node
    reference = node["$ref"]
    if not isinstance(reference, str) or not reference.startswith("#"):
        raise Unenforceable(f'$ref must start with "#", and {reference!r:.100} is not fetched')
    target: Any = root
    with suppress(LookupError, TypeError, ValueError):
        anchor, *steps = unquote(reference[1:]).split("/")
        for step in steps:
            key = step.replace("~1", "/").replace("~0", "~")
            target = target[int(key) if isinstance(target, list) else key]
        return node if anchor else target
    return node


def _drop_idle(node: Schema) -> None:
    """Keywords that assert nothing, but that llguidance would refuse or obey."""
    for key in "$schema", "x-guidance":
        node.pop(key, None)
    if node.get("uniqueItems") is False:
        del node["uniqueItems"]
    if node.get("propertyNames") in ({}, True, {"type": "string"}):
        del node["propertyNames"]


def _bound(node: Schema, ranged: bool) -> None:
    for name, sign in ("Minimum", -1), ("Maximum", 1):
        keys = name.lower(), f"exclusive{name}"
        if ranged and _is_open_number(node) and node.keys().isdisjoint(keys):
            node[name.lower()] = sign * _LARGEST
        for key in keys:
            if type(node.get(key)) not in (int, float):
                continue
            if sign * node[key] < -_LARGEST:
                raise Unenforceable(f"{key} is beyond ±2^53")
            node[key] = bound = sign * _readable(min(sign * node[key], _LARGEST))
            exclusive = key != name.lower() or node.get(f"exclusive{name}") is True
            if exclusive and node.get("type") != "integer":
                node[key] = sign * _just_under(sign * bound)


def _is_open_number(node: Schema) -> bool:
    kinds = node["type"] if isinstance(node.get("type"), list) else [node.get("type")]
    numeric = "number" in kinds or "integer" in kinds
    return numeric and node.keys().isdisjoint(("const", "enum", "$ref"))


def _readable(number: float) -> float:
    """Rounds down to what llguidance reads exactly."""
    if isinstance(number, int):
        return number
    return float(_READ_DIGITS.create_decimal(str(number)))


def _check_constants(node: Schema) -> None:
    for key in "const", "enum", "multipleOf":
        for value in _leaves(node.get(key)):
            if isinstance(value, str) and (control := UNSPELLABLE.search(value)):
                raise Unenforceable(f"{key} has the control character U+{ord(control[0]):04X}")
            if isinstance(value, int | float) and abs(value) > _LARGEST:
                raise Unenforceable(f"{key} has a number beyond ±2^53")
            if isinstance(value, float) and _readable(value) != value:
                raise Unenforceable(f"{key} has {value}, with over 15 digits or 22 decimal places")


def _leaves(value: object) -> Iterator[object]:
    if isinstance(value, dict | list):
        for part in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from _leaves(part)
    else:
        yield value


def _just_under(bound: float) -> float:
    """0.99999999999999999 is parsed as 1, and llguidance lets 0 pass an exclusive bound of 0."""
    return float(_SURE_DIGITS.next_minus(Decimal(str(bound)))) if bound else -1e-13


def _settle_one_of(node: Schema, root: Schema) -> None:
    """Branches that exclude each other make it an anyOf. llguidance cannot see that past a $ref."""
    if "oneOf" not in node or "anyOf" in node:
        return
    branches = [_target(each, root) for each in node["oneOf"] if isinstance(each, dict)]
    if len(branches) < len(node["oneOf"]) or not all(isinstance(b, dict) for b in branches):
        return
    kinds = [branch.get("type") for branch in branches]
    others = ["number" if kind == "integer" else kind for kind in kinds if kind != "object"]
    if not all(isinstance(kind, str) for kind in kinds) or len(set(others)) < len(others):
        return
    objects = [branch for branch in branches if branch["type"] == "object"]
    if len(objects) > 1:
        tags = (tag for tag in objects[0].get("properties", {}) if _tells_apart(tag, objects))
        if (tag := next(tags, None)) is None:
            return
        for branch in objects:
            branch["required"] = list(dict.fromkeys([*branch.get("required", ()), tag]))
    node["anyOf"] = node.pop("oneOf")


def _tells_apart(tag: str, objects: list[Schema]) -> bool:
    values: list[object] = []
    for branch in objects:
        field = branch.get("properties", {}).get(tag)
        if not isinstance(field, dict) or field.keys().isdisjoint(("const", "enum")):
            return False
        values += [field["const"]] if "const" in field else field["enum"]
    return all(isinstance(each, str | int) for each in values) and len(set(values)) == len(values)


def _combines(node: Schema) -> bool:
    """Whether one object's keys may be declared in several places."""
    parts = len(node.get("allOf", ())) + ("$ref" in node) + ("anyOf" in node)
    return "oneOf" in node or parts + (not _OBJECT_KEYWORDS.isdisjoint(node)) > 1


def _spell_patterns(node: Schema) -> None:
    try:
        if (key := "pattern") in node:
            node[key] = spellable(node[key])
        if (key := "patternProperties") in node:
            rewritten = {spellable(pattern): value for pattern, value in node[key].items()}
            if len(rewritten) < len(node[key]):
                raise ValueError("one pattern in two spellings")
            node[key] = rewritten
    except ValueError as cause:
        raise Unenforceable(f"{key} cannot be enforced with {cause}") from None


def _spell_format(node: Schema) -> None:
    """A format outside the standard is an annotation."""
    name = node.pop("format", None)
    if name in _UNENFORCED_FORMATS:
        raise Unenforceable(f'format "{name}" cannot be enforced')
    if name in _FORMATS:
        node["format"] = _FORMATS[name]
    elif name in _PATTERNS:
        node.setdefault("allOf", []).append({"pattern": f"^({_PATTERNS[name]})$"})


def _limit_keys(node: Schema, closing: bool) -> None:
    """Left open, an object lets a small model invent keys for ever."""
    declared, required = node.get("properties", {}), node.get("required", ())
    opened = {"minProperties", "patternProperties"} & node.keys()
    if closing and declared and not opened and declared.keys() >= set(required):
        node.setdefault("additionalProperties", False)
    # Nothing stops an invented key from coming twice, and a parser counts it once.
    invents = node.get("additionalProperties") is not False or "patternProperties" in node
    if invents and node.get("minProperties", 0) > len(required) + 1:
        raise Unenforceable("minProperties cannot be enforced over keys that are not declared")
