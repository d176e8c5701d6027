"""A schema as a tree of subschemas."""

from contextlib import suppress
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]

_MAPS = ("properties", "patternProperties", "$defs", "definitions")
CHILDREN = ("anyOf", "oneOf", "allOf", "prefixItems", "items", "additionalItems")


class Unenforceable(Exception):
    """Its text names the keyword or the limit."""


def subschemas(root: Schema) -> list[Schema]:
    """Every subschema, once. A property named like a keyword is not taken for one."""
    found: dict[int, Schema] = {}
    stack: list[object] = [root]
    while stack:
        node = stack.pop()
        if isinstance(node, list):
            stack += node
        elif isinstance(node, dict) and id(node) not in found:
            found[id(node)] = node
            stack += [node.get(key) for key in (*CHILDREN, "additionalProperties")]
            stack += [list(node[key].values()) for key in _MAPS if isinstance(node.get(key), dict)]
            stack.append(target_of(node, root))
    return list(found.values())


def target_of(node: Schema, root: Schema) -> Any:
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


def references(root: Schema) -> list[str]:
    return [str(node["$ref"]) for node in subschemas(root) if "$ref" in node]
