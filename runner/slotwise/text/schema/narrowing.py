"""The rewrites, in their order. Each may narrow what is valid, and none widens it."""

from slotwise.text.schema.limits import check_counts
from slotwise.text.schema.one_of import settle_one_of
from slotwise.text.schema.strings import spell_format, spell_patterns
from slotwise.text.schema.tree import CHILDREN, Schema, Unenforceable, checking_types, subschemas
from slotwise.text.schema.values import bound_numbers, check_constants

_OBJECT_KEYWORDS = {"properties", "required", "minProperties", "additionalProperties"}
_KEY_SOURCES = {*_OBJECT_KEYWORDS, "patternProperties", "$ref", "const", "enum", *CHILDREN}


def narrow(root: Schema, ranged: bool) -> None:
    """`ranged` gives numbers the bounds that they lack."""
    nodes = subschemas(root)
    with checking_types():
        check_counts(nodes)
        for node in nodes:
            _drop_idle(node)
            check_constants(node)
            bound_numbers(node, ranged)
            settle_one_of(node, root)
        closing = not any(map(_combines, nodes))
        for node in nodes:
            spell_patterns(node)
            spell_format(node)
            _limit_keys(node, closing)


def close_if_bare(parameters: Schema) -> None:
    """A tool that says nothing of its arguments takes none."""
    if not any(parameters.get(key) for key in _KEY_SOURCES):
        parameters.setdefault("additionalProperties", False)


def _drop_idle(node: Schema) -> None:
    """Keywords that assert nothing, but that llguidance would refuse or obey."""
    for key in "$schema", "x-guidance":
        node.pop(key, None)
    if node.get("uniqueItems") is False:
        del node["uniqueItems"]
    if node.get("propertyNames") in ({}, True, {"type": "string"}):
        del node["propertyNames"]


def _combines(node: Schema) -> bool:
    """Whether one object's keys may be declared in several places."""
    parts = len(node.get("allOf", ())) + ("$ref" in node) + ("anyOf" in node)
    return "oneOf" in node or parts + (not _OBJECT_KEYWORDS.isdisjoint(node)) > 1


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
