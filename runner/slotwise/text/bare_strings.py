"""Strings that are written without JSON's quotes and escapes, and end at a closing tag."""

import json
import re
from typing import NamedTuple

from slotwise.text import lark
from slotwise.text.arguments import Arguments
from slotwise.text.scanner import Scan, Scanner, Sink
from slotwise.text.schema.strings import as_full_match
from slotwise.text.schema.tree import Schema, assertions

JSON_TYPES = {
    str: "string",
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
}
_ESCAPED = re.compile(rb'["\\\x00-\x1f]')
_STRING = {"type", "minLength", "maxLength", "pattern", "allOf"}


class BareString(NamedTuple):
    # Its first character is `<`, and no other is.
    close: str
    # White space before the closing tag that is no part of the string.
    padding: str = ""

    @property
    def ending(self) -> str:
        return self.padding + self.close

    def free(self, arguments: Arguments) -> str:
        """The expression for any text, and the closing tag."""
        return arguments.shortest(lark.regex(f"(?s:.*){re.escape(self.close)}"))

    def rule(self, arguments: Arguments, node: Schema) -> str | None:
        """The expression for a branch's strings and the closing tag, if they can be checked."""
        keywords = assertions(node, arguments.lenient)
        if (listed := constants(node)) is not None:
            texts = [each if isinstance(each, str) else json.dumps(each) for each in listed]
            alone = keywords - {"type"} in ({"enum"}, {"const"}) or arguments.lenient
            if not alone or any(self.close in each for each in texts):
                return None
            return lark.any_of(each + self.ending for each in texts)
        parts = [node, *node.get("allOf", ())]
        simple = all(isinstance(each, dict) and each.keys() == {"pattern"} for each in parts[1:])
        if not simple or not keywords.isdisjoint(("$ref", "anyOf", "oneOf")):
            unchecked = arguments.lenient and node.get("type") == "string"
            return self.free(arguments) if unchecked else None
        patterns = [as_full_match(each["pattern"]) for each in parts if "pattern" in each]
        if not arguments.lenient and (None in patterns or not keywords <= _STRING):
            return None
        limits = [lark.regex(each, ascii_classes="dw") for each in patterns if each is not None]
        if keywords & {"minLength", "maxLength"}:
            most = f"{node['maxLength']:d}" if "maxLength" in node else ""
            limits.append(f"/(?s:.{{{node.get('minLength', 0):d},{most}}})/")
        if not limits:
            return self.free(arguments)
        # Text without the closing tag. Written with `~`, it would use up llguidance's work limit.
        unclosed = lark.regex(f"[^<]*(<({_not_starting_with(self.close[1:])}))*")
        body = " & ".join([*limits, unclosed])
        return arguments.named(f"({body}) {lark.literal(self.ending)}", terminal=True)


def read(scanner: Scanner, sink: Sink, *ends: bytes) -> Scan[None]:
    """Streams a bare string as a JSON one."""
    sink(b'"')
    yield from scanner.until(*ends, sink=lambda text: sink(_escaped(text)))
    sink(b'"')


def quoted(text: bytes) -> bytes:
    return b'"%s"' % _escaped(text)


def constants(node: Schema) -> list[object] | None:
    """The only values that a branch takes, if it lists them."""
    listed = [node["const"]] if "const" in node else node.get("enum")
    declared = _declared_kinds(node)
    return listed and [each for each in listed if JSON_TYPES[type(each)] in declared]


def kinds(node: Schema) -> set[str]:
    """The JSON types of a branch's values."""
    if (listed := constants(node)) is not None:
        return {JSON_TYPES[type(each)] for each in listed}
    return _declared_kinds(node)


def _declared_kinds(node: Schema) -> set[str]:
    declared = node.get("type", "object" if "properties" in node else list(JSON_TYPES.values()))
    names = set(declared) if isinstance(declared, list) else {declared}
    return names | {"integer"} if "number" in names else names


def _not_starting_with(text: str) -> str:
    """A regex for the strings that have no `<` and do not start with `text`."""
    initial = re.escape(text[0])
    ends_or_differs = f"|[^<{initial}][^<]*"
    if len(text) == 1:
        return ends_or_differs
    return f"{ends_or_differs}|{initial}({_not_starting_with(text[1:])})"


def _escaped(text: bytes) -> bytes:
    return _ESCAPED.sub(lambda match: json.dumps(match[0].decode())[1:-1].encode(), text)
