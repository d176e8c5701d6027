"""A schema as a tree of subschemas."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]

# Keywords that hold subschemas: MAPS by name, and CHILDREN alone or in a list.
MAPS = ("properties", "patternProperties", "$defs", "definitions")
CHILDREN = ("anyOf", "oneOf", "allOf", "prefixItems", "items", "additionalItems")
_ENFORCED = {*CHILDREN, "properties", "patternProperties"} | set(
    """type enum const $ref required additionalProperties minProperties maxProperties minItems
    maxItems minLength maxLength pattern format minimum maximum exclusiveMinimum exclusiveMaximum
    multipleOf""".split()  # noqa: SIM905
)
_UNENFORCED = set(
    """not if then else uniqueItems contains minContains maxContains propertyNames dependencies
    dependentRequired dependentSchemas unevaluatedItems unevaluatedProperties $dynamicRef
    $recursiveRef""".split()  # noqa: SIM905
)


class Unenforceable(Exception):
    """Its text names the keyword or the limit."""


@contextmanager
def checking_types() -> Iterator[None]:
    """Lets the code inside assume that each keyword's value has the right type."""
    try:
        yield
    except (TypeError, AttributeError, ValueError):
        raise Unenforceable("a keyword of the schema has a value of the wrong type") from None


def assertions(node: Schema, lenient: bool = False) -> set[str]:
    """The keywords that limit a node's values. `lenient` leaves out those never enforced."""
    return {key for key in node if key in _ENFORCED or (key in _UNENFORCED and not lenient)}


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
            stack += [list(node[key].values()) for key in MAPS if isinstance(node.get(key), dict)]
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
