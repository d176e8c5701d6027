"""Finds the keywords of a schema that cannot be enforced, by trying each on its own."""

import json
from collections.abc import Callable, Iterator
from functools import cache

from slotwise.text.schema.tree import CHILDREN, MAPS, Schema, Unenforceable, assertions, target_of

_NESTING = {*CHILDREN, "additionalProperties", "$ref"}


def drop_faults(root: Schema, check: Callable[[str], object]) -> Iterator[str]:
    """Removes each such keyword, and says what was wrong. `check` raises for a schema's text."""

    @cache
    def fault(text: str) -> str:
        try:
            check(text)
        except Unenforceable as cause:
            return str(cause)
        return ""

    for path, node in _with_paths(root, ""):
        where = f"{path:.200}: " if path else ""
        if cause := _reference_fault(node, root):
            del node["$ref"]
            yield where + cause
        # Some fail only together, such as a minimum above a maximum, so each is tried with these.
        kept: Schema = {}
        # In reverse order, `properties` comes before `minProperties`, which depends on it.
        for key in sorted(assertions(node) - _NESTING, reverse=True):
            value = node[key]
            if key == "properties" and node.keys().isdisjoint(("minProperties", "maxProperties")):
                continue
            if key in ("properties", "patternProperties") and isinstance(value, dict):
                value = dict.fromkeys(value, True)
            if cause := fault(json.dumps(kept | {key: value})):
                del node[key]
                yield where + cause
            else:
                kept[key] = value


def _reference_fault(node: Schema, root: Schema) -> str:
    try:
        missing = "$ref" in node and target_of(node, root) is node and "/" in node["$ref"]
    except Unenforceable as cause:
        return str(cause)
    return f"$ref {node['$ref']!r:.100} leads nowhere" if missing else ""


def _with_paths(node: object, path: str) -> Iterator[tuple[str, Schema]]:
    """Each subschema, with the names of the properties and definitions that lead to it."""
    if isinstance(node, list):
        for each in node:
            yield from _with_paths(each, path)
    elif isinstance(node, dict):
        yield path, node
        for key in (*CHILDREN, "additionalProperties"):
            yield from _with_paths(node.get(key), path)
        for key in MAPS:
            for name, each in node[key].items() if isinstance(node.get(key), dict) else ():
                yield from _with_paths(each, f"{path}.{name}" if path else name)
