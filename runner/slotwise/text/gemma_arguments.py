"""Gemma 4's arguments: `{city:<|"|>Oslo<|"|>,days:[1,2]}`, or JSON with bare keys and strings.

A part of a schema that this notation cannot enforce is written as JSON, so the parser reads both.
"""

import json
import re
from collections.abc import Collection

from slotwise.text import bare_strings, lark
from slotwise.text.arguments import Arguments, ArgumentSyntax, Fields
from slotwise.text.bare_strings import BareString, kinds
from slotwise.text.scanner import Scan, Scanner, Sink
from slotwise.text.schema.tree import Schema, assertions

_QUOTE = '<|"|>'
_STRING = BareString(_QUOTE)
_BARE_KEY = r"""[^\x00-\x20"'<:,{}\[\]][^\x00-\x1f"<:{}]*"""
_ANY_VALUE = {
    "anyOf": [{"type": kind} for kind in ("string", "number", "boolean", "null", "array", "object")]
}
_SPACED = {b",": b", ", b":": b": ", b" ": b""}


class GemmaArguments(Arguments):
    comma = '","'

    def _body(self, node: Schema) -> str:
        if not assertions(node, self.lenient):
            return self.value(_ANY_VALUE)
        if kinds(node) == {"string"} and (text := _STRING.rule(self, node)):
            return f"{lark.literal(_QUOTE)} {text}"
        if self.keys_of(node) == {}:
            return self._object({}, (), node.get("additionalProperties", True))
        if node.get("type") == "array" and not isinstance(node.get("items"), dict | list):
            node = node if node.get("items") is False else node | {"items": _ANY_VALUE}
        return super()._body(node)

    def _key(self, key: str) -> str:
        return lark.any_of(_spellings(key))

    def _other_key(self, declared: Collection[str]) -> str:
        bare = lark.regex(f"{_BARE_KEY}:")
        taken = f" & ~{lark.any_of(f'{key}:' for key in declared)}" if declared else ""
        return self.named(bare + taken, terminal=True)


class GemmaSyntax(ArgumentSyntax):
    builder = GemmaArguments
    keeps_order = False

    @property
    def example(self) -> str:
        return self.write("parameter name", "value")

    def write(self, key: str, text: str) -> str:
        return f"{{{key}:{_QUOTE}{text}{_QUOTE}}}"

    def read(self, scanner: Scanner, fields: Fields, after: str, sink: Sink) -> Scan[None]:
        quote, brackets, key_is_next = _QUOTE.encode(), list[bytes](), False
        while True:
            initial = yield from scanner.peek()
            if initial == quote[:1]:
                yield from scanner.until(quote)
                yield from bare_strings.read(scanner, sink, quote)
            elif initial == b'"':
                sink(scanner.take(1))
                yield from scanner.json_string(sink)
            elif key_is_next and initial not in b" }":
                sink(bare_strings.quoted((yield from scanner.word_before(b":"))))
            else:
                sink(_SPACED.get(scanner.take(1), initial))
                if initial in b"{[":
                    brackets.append(initial)
                elif initial in b"}]":
                    brackets.pop()
            if not brackets:
                return
            if initial != b" ":
                key_is_next = initial in b"{," and brackets[-1] == b"{"


def _spellings(key: str) -> list[str]:
    """The model quotes a key that is no identifier, though its template does not."""
    spellings = [key] if re.fullmatch(_BARE_KEY, key) else []
    if not key.isidentifier():
        spellings.append(json.dumps(key, ensure_ascii=False))
        if _QUOTE not in key:
            spellings.append(_QUOTE + key + _QUOTE)
    return [f"{each}:" for each in spellings]
