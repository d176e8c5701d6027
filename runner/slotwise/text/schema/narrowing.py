"""The rewrites, in their order. Each may narrow what is valid, and none widens it."""

from slotwise.text.schema.limits import check_counts
from slotwise.text.schema.strings import rewrite_format, rewrite_patterns
from slotwise.text.schema.tree import (
    CHILDREN,
    Schema,
    Unenforceable,
    checking_types,
    subschemas,
    target_of,
)
from slotwise.text.schema.values import bound_numbers, check_constants

_OBJECT_KEYWORDS = {"properties", "required", "minProperties", "additionalProperties"}
_KEY_SOURCES = {*_OBJECT_KEYWORDS, "patternProperties", "$ref", "const", "enum", *CHILDREN}


def narrow(root: Schema, ranged: bool) -> None:
    """`ranged` gives numbers the bounds that they lack."""
    nodes = subschemas(root)
    with checking_types():
        check_counts(nodes)
        for node in nodes:
            _drop_no_ops(node)
            check_constants(node)
            bound_numbers(node, ranged)
            _one_of_to_any_of(node, root)
        closing = not any(map(_combines, nodes))
        for node in nodes:
            rewrite_patterns(node)
            rewrite_format(node)
            _limit_keys(node, closing)


def close_if_bare(parameters: Schema) -> None:
    """A tool that says nothing of its arguments takes none."""
    if not any(parameters.get(key) for key in _KEY_SOURCES):
        parameters.setdefault("additionalProperties", False)


def _drop_no_ops(node: Schema) -> None:
    """Keywords that assert nothing, but that llguidance would refuse or obey."""
    for key in "$schema", "x-guidance":
        node.pop(key, None)
    if node.get("uniqueItems") is False:
        del node["uniqueItems"]
    if node.get("propertyNames") in ({}, True, {"type": "string"}):
        del node["propertyNames"]


def _combines(node: Schema) -> bool:
    """Whether one object's keys may be declared in several places."""
    places = len(node.get("allOf", ())) + len(node.keys() & {"$ref", "anyOf"})
    if node.keys() & _OBJECT_KEYWORDS:
        places += 1
    return "oneOf" in node or places > 1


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


def _one_of_to_any_of(node: Schema, root: Schema) -> None:
    """Valid if the branches exclude each other, which llguidance cannot see through a $ref."""
    if "oneOf" not in node or "anyOf" in node:
        return
    branches = [target_of(each, root) for each in node["oneOf"] if isinstance(each, dict)]
    if len(branches) < len(node["oneOf"]) or not all(isinstance(b, dict) for b in branches):
        return
    kinds = [branch.get("type") for branch in branches]
    others = ["number" if kind == "integer" else kind for kind in kinds if kind != "object"]
    if not all(isinstance(kind, str) for kind in kinds) or len(set(others)) < len(others):
        return
    objects = [branch for branch in branches if branch["type"] == "object"]
    if len(objects) > 1:
        tags = (tag for tag in objects[0].get("properties", {}) if _is_discriminator(tag, objects))
        if (tag := next(tags, None)) is None:
            return
        for branch in objects:
            branch["required"] = list(dict.fromkeys([*branch.get("required", ()), tag]))
    node["anyOf"] = node.pop("oneOf")


def _is_discriminator(tag: str, objects: list[Schema]) -> bool:
    values: list[object] = []
    for branch in objects:
        field = branch.get("properties", {}).get(tag)
        if not isinstance(field, dict) or field.keys().isdisjoint(("const", "enum")):
            return False
        values += [field["const"]] if "const" in field else field["enum"]
    return all(isinstance(each, str | int) for each in values) and len(set(values)) == len(values)
