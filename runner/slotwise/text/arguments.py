"""The grammar of a tool's arguments, with an object's keys in any order.

llguidance's `%json` keeps to the schema's order, so a model that writes a later key first can no
longer write an earlier one. Here objects, and what holds them, become rules of their own, and
`%json` gets the rest. An object's rule has a parameter with a bit for each key that was written.
"""

import json
from collections.abc import Collection, Iterator, Mapping
from hashlib import blake2b
from typing import Any, NamedTuple

from slotwise.text import lark
from slotwise.text.scanner import Scan, Scanner, Sink
from slotwise.text.schema.tree import Schema, Unenforceable, assertions, references, target_of
from slotwise.text.schema.values import is_unbounded

# Keys past these may come twice, which JSON allows.
_BITS = 64
_MAX_CHARACTERS = 2 << 20
_MAX_COUNTED_ITEMS = 10_000
_DEFINITIONS = ("$defs", "definitions")
_OBJECT = {"type", "properties", "required", "additionalProperties"}
_ARRAY = {"type", "items", "minItems", "maxItems"}
_NUMBER = r"/-?(0|[1-9][0-9]{0,15})(\.[0-9]{1,22})?([eE][+-]?[0-9]{1,2})?/"
_KEY = r'/"([^"\\\x00-\x1f\x7f]|\\["\\bfnrt])*"/'


class Arguments:
    """Gathers the rules for one tool. `lenient` skips the keywords that cannot be enforced."""

    comma = f"/{lark.CALL_COMMA}/"

    def __init__(self, root: Schema, prefix: str, ordered: bool, lenient: bool) -> None:
        self.root = root
        self.lenient = lenient
        self._prefix = prefix
        self._ordered = ordered
        self._rules: dict[str, str] = {}
        self._characters = 0
        # By `id` of the subschema, which is kept alive here so that its id is not reused.
        self._names: dict[int, tuple[str, Schema]] = {}
        self._by_type: dict[int, list[Schema]] = {}
        self._pending: list[tuple[str, Schema]] = []

    def rules(self) -> list[str]:
        """The rules that the expressions returned so far refer to. Tools may share some."""
        while self._pending:
            name, node = self._pending.pop()
            self._add(name, self._body(node))
        return [f"{name}: {body}" for name, body in self._rules.items()]

    def value(self, node: Any) -> str:
        """The expression for a subschema's values, as JSON."""
        if self._ordered and isinstance(node, dict):
            return self._as_json_rule(node)
        return self.either([self._name(branch) for branch in self.branches(node)])

    def either(self, expressions: list[str]) -> str:
        if not expressions:
            raise Unenforceable("no value can satisfy a part of it")
        return expressions[0] if len(expressions) == 1 else self.named(" | ".join(expressions))

    def named(self, body: str, terminal: bool = False) -> str:
        name = f"v{_digest(body)}"
        return self._add(name.upper() if terminal else name, body)

    def shortest(self, regex: str) -> str:
        """The expression for text that ends as soon as it matches."""
        name = f"s{_digest(regex)}"
        self._add(f"{name}[lazy]", regex)
        return name

    def branches(self, start: Any) -> Iterator[Schema]:
        """The subschemas of which a value must fit one, past references and unions."""
        stack, seen = [start], set()
        while stack:
            node = stack.pop()
            if node is True:
                yield {}
            elif isinstance(node, dict) and id(node) not in seen:
                seen.add(id(node))
                self._count_size(1)
                if (parts := self._alternatives(node)) is None:
                    yield node
                else:
                    stack += reversed(parts)
            elif node is not False and not isinstance(node, dict):
                raise Unenforceable("a subschema must be a JSON object")

    def keys_of(self, node: Schema) -> dict[str, Any] | None:
        """An object's declared keys with their subschemas, if each can be enforced alone."""
        required, others = node.get("required", []), node.get("additionalProperties", True)
        declared = node.get("properties", {})
        if (
            node.get("type", "object" if declared else None) != "object"
            or not assertions(node, self.lenient) <= _OBJECT
            or not (isinstance(declared, dict) and isinstance(required, list))
            or not all(isinstance(key, str) for key in required)
        ):
            return None
        keys = declared | {key: others for key in required if key not in declared}
        return {key: each for key, each in keys.items() if each is not False or key in required}

    def members(
        self, entries: Mapping[str, str], required: Collection[str], other: str, separator: str
    ) -> str:
        """The expression for an object's entries. `other` is that of an undeclared key, if any."""
        if self._ordered or len(required) > _BITS:
            assert not separator
            listed = (f"({e})" if key in required else f"({e})?" for key, e in entries.items())
            return " ".join(['""', *listed, f"({other})*" if other else ""])
        if not entries:
            return f"({other} ({separator} {other})*)?" if other else '""'
        # `first` and `later` are the alternatives for the first entry and for each one after it.
        # Required keys get the lowest bits, and the object may end once those are all set.
        rest = f"{self._prefix}r{len(self._rules)}"
        first = [] if required else ['""']
        later = [f'"" %if is_ones([0:{len(set(required))}])' if required else '""']
        by_bit = [entries[key] for key in sorted(entries, key=lambda key: key not in required)]
        for bit, entry in enumerate(by_bit[:_BITS]):
            first.append(f"{entry} {rest}::{1 << bit:#x}")
            later.append(f"{separator} {entry} {rest}::set_bit({bit}) %if bit_clear({bit})")
        for entry in by_bit[_BITS:] + ([other] if other else []):
            first.append(f"{entry} {rest}::0x0")
            later.append(f"{separator} {entry} {rest}::_")
        self._add(f"{rest}::_", " | ".join(later))
        return f"({' | '.join(first)})"

    def _alternatives(self, node: Schema) -> list[Any] | None:
        """What a node stands for if it is only a reference, a union or a list of types."""
        keywords = assertions(node, self.lenient)
        if keywords - {"type"} == {"$ref"} and (target := target_of(node, self.root)) is not node:
            agrees = isinstance(target, dict) and target.get("type") == node.get("type")
            return [target] if agrees or "type" not in node else None
        for union in ("anyOf", "oneOf") if self.lenient else ("anyOf",):
            if keywords == {union}:
                return list(node[union])
        if keywords == {"allOf"} and len(node["allOf"]) == 1:
            return list(node["allOf"])
        if isinstance(kinds := node.get("type"), list) and keywords.isdisjoint(("enum", "const")):
            return self._by_type.setdefault(id(node), [_of_type(node, kind) for kind in kinds])
        return None

    def _name(self, node: Schema) -> str:
        if id(node) not in self._names:
            self._names[id(node)] = entry = f"{self._prefix}n{len(self._names)}", node
            self._pending.append(entry)
        return self._names[id(node)][0]

    def _body(self, node: Schema) -> str:
        keys, required = self.keys_of(node), node.get("required", ())
        if keys and len(required) <= _BITS:
            return self._object(keys, required, node.get("additionalProperties", True))
        if node.get("type") == "array" and assertions(node, self.lenient) <= _ARRAY:
            least, most = node.get("minItems", 0), node.get("maxItems")
            counts = least, _MAX_COUNTED_ITEMS if most is None else most
            simple = all(type(each) is int for each in counts) and counts[1] > 1
            if simple and 0 <= least <= counts[1] <= _MAX_COUNTED_ITEMS and _has_items(node):
                item, upper = self.value(node["items"]), "" if most is None else most - 1
                items = f"({item} ({self.comma} {item}){{{max(least - 1, 0)},{upper}}})"
                return f'"[" {items} "]"' if least else f'"[" {items}? "]"'
        if self.lenient and node.get("type") == "number" and is_unbounded(node):
            # With a range there is no exponent, and 1e-5 would be cut to 1.
            return _NUMBER
        return self._as_json_rule(node)

    def _object(self, keys: dict[str, Any], required: Collection[str], others: Any) -> str:
        entries = {key: f"{self._key(key)} {self.value(each)}" for key, each in keys.items()}
        other = "" if others is False else f"{self._other_key(keys)} {self.value(others)}"
        return f'"{{" {self.members(entries, required, other, self.comma)} "}}"'

    def _key(self, key: str) -> str:
        # Use the same lexemes as %json does, since the lexer takes the longest that matches.
        return f"{_quoted(key)} /{lark.CALL_COLON}/"

    def _other_key(self, declared: Collection[str]) -> str:
        key = self.named(f"{_KEY} & ~({' | '.join(map(_quoted, declared))})", terminal=True)
        return f"{key} /{lark.CALL_COLON}/"

    def _as_json_rule(self, node: Schema) -> str:
        if node is not self.root and (targets := references(node)):
            if not all(each.startswith(("#/$defs/", "#/definitions/")) for each in targets):
                raise Unenforceable("a part of it refers to another outside $defs")
            node = node | {key: self.root[key] for key in _DEFINITIONS if key in self.root}
        asserted = {key: node[key] for key in node if key not in ("title", "description")}
        return self.named(lark.json_value(asserted, self.lenient, in_call=True))

    def _add(self, name: str, body: str) -> str:
        self._count_size(len(body))
        self._rules[name] = body
        return name

    def _count_size(self, characters: int) -> None:
        self._characters += characters
        if self._characters > _MAX_CHARACTERS:
            raise Unenforceable("it is too large to take apart")


class Parameter(NamedTuple):
    """How to read a parameter's text, where its type is not written beside it."""

    # Text that is JSON of one of these types is taken as such.
    kinds: frozenset[str] = frozenset()
    # It may be a string, written without quotes.
    bare: bool = False
    # These stay strings even if they look like another type.
    enum_strings: frozenset[bytes] = frozenset()
    # Free text also ends at a closing tag that has no line of its own.
    free: bool = False


# By parameter name. "" stands for every undeclared parameter.
Fields = Mapping[str, Parameter]


class ArgumentSyntax:
    """How a model writes a call's arguments. This is JSON, and subclasses are other notations."""

    builder = Arguments
    # Whether the notation can be held to the order of a schema's keys.
    keeps_order = True

    @property
    def example(self) -> str:
        """For a model that must be told how to write a call."""
        return "<arguments as a JSON object>"

    def write(self, key: str, text: str) -> str:
        """Arguments that are one string."""
        return json.dumps({key: text})

    def rule(self, arguments: Arguments) -> tuple[str, Fields]:
        return arguments.value(arguments.root), {}

    def read(self, scanner: Scanner, fields: Fields, after: str, sink: Sink) -> Scan[None]:
        """`sink` gets them as JSON. `after` is the text that follows them."""
        yield from scanner.json_object(sink)


def _digest(text: str) -> str:
    return blake2b(text.encode(), digest_size=10).hexdigest()


def _quoted(key: str) -> str:
    return lark.literal(json.dumps(key, ensure_ascii=False))


def _of_type(node: Schema, kind: object) -> Schema:
    """Null and booleans are bound by none of the keywords that are meant for the other types."""
    free = kind in ("null", "boolean") and node.keys().isdisjoint(
        ("$ref", "anyOf", "allOf", "oneOf")
    )
    return {"type": kind} if free else node | {"type": kind}


def _has_items(node: Schema) -> bool:
    return isinstance(node.get("items"), dict)
