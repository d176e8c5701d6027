"""Arguments in tags, as in Qwen's `<parameter=key>`. A string is bare, and all else is JSON."""

import re
from dataclasses import dataclass
from typing import Any

import msgspec

from slotwise.text import bare_strings, lark
from slotwise.text.arguments import Arguments, ArgumentSyntax, Fields, Parameter
from slotwise.text.bare_strings import JSON_TYPES, BareString, constants, kinds
from slotwise.text.scanner import Scan, Scanner, Sink
from slotwise.text.schema.tree import assertions

_INITIALS = {"null": b"nN", "boolean": b"tfTF", "array": b"[", "object": b"{"}
_DIGITS = b"-0123456789"
# Qwen's own templates print these as Python does, so its models have learnt to.
_FROM_PYTHON = {b"None": b"null", b"True": b"true", b"False": b"false"}
_IS_STRING, _IS_JSON = 'true">', 'false">'


@dataclass(frozen=True)
class XmlSyntax(ArgumentSyntax):
    """Each argument is `before_key`, its key, `after_key`, its value, a closing tag and `gap`."""

    before_key: str
    after_key: str
    value: BareString
    gap: str = "\n"

    @property
    def example(self) -> str:
        return self.write("parameter name", "value")

    def write(self, key: str, text: str) -> str:
        return self.before_key + key + self.after_key + text + self.value.ending + self.gap

    def rule(self, arguments: Arguments) -> tuple[str, Fields]:
        """Properties that cannot be enforced one by one are written as one JSON object."""
        root, *others = list(arguments.branches(arguments.root)) or [{}]
        keys, gap = arguments.keys_of(root), lark.literal(self.gap)
        # Models that share a format with no padding differ in where they break its lines.
        gap += "" if self.value.padding else "?"
        any_key = r'[^<>\n"]+' if '"' in self.after_key else r"[^<>\n]+"
        if others or keys is None or not all(re.fullmatch(any_key, key) for key in keys):
            return f"{arguments.value(arguments.root)} {gap}", {}
        openings = {key: lark.literal(self.before_key + key + self.after_key) for key in keys}
        if (undeclared := root.get("additionalProperties", True)) is not False:
            opening = lark.regex(re.escape(self.before_key) + any_key)
            taken = f" & ~({' | '.join(openings.values())})" if keys else ""
            whole = f"({opening} {lark.literal(self.after_key)}){taken}"
            openings[""] = arguments.named(whole, terminal=True)
        entries, fields = {}, {}
        for key, opening in openings.items():
            value, fields[key] = self._value(arguments, keys.get(key, undeclared))
            entries[key] = f"{opening} {value} {gap}"
        other = entries.pop("", "")
        return arguments.members(entries, root.get("required", ()), other, ""), fields

    def read(self, scanner: Scanner, fields: Fields, after: str, sink: Sink) -> Scan[None]:
        yield from scanner.skip_space()
        if scanner.unread.startswith(b"{"):
            yield from scanner.json_object(sink)
            return
        sink(b"{")
        opening, end, separator = self.before_key.encode(), after.split()[0].encode(), b""
        while (yield from scanner.until(opening, end)) == opening:
            key = yield from scanner.word(self.after_key.encode())
            sink(separator + bare_strings.quoted(key) + b": ")
            yield from self._read_value(scanner, fields.get(key.decode()) or fields[""], sink)
            separator = b", "
        sink(b"}")

    def _value(self, arguments: Arguments, node: Any) -> tuple[str, Parameter]:
        """The expression for a parameter's value and its closing tag."""
        branches = list(arguments.branches(node))
        texts = [self.value.rule(arguments, each) for each in branches if "string" in kinds(each)]
        types = frozenset(kind for each in branches for kind in kinds(each)) - {"string"}
        free = self.value.free(arguments)
        # Free text that looks like a number or a list is read as one, which no grammar has checked.
        exact = types <= {"null", "boolean"} or any(not assertions(each) for each in branches)
        # A string in a list may hold the closing tag, which then must not be taken for the end.
        ends_clearly = free in texts or self.value.padding or types.isdisjoint(("array", "object"))
        close = lark.literal(self.value.ending)
        if None in texts or (texts and not (ends_clearly and (exact or arguments.lenient))):
            return f"{arguments.value(node)} {close}", Parameter()
        listed = [each for branch in branches for each in constants(branch) or ()]
        strings = frozenset(each.encode() for each in listed if isinstance(each, str))
        field = Parameter(types, bool(texts), strings)
        if free in texts:
            return free, field._replace(free=True)
        values = [f"{arguments.value(b)} {close}" for b in branches if "string" not in kinds(b)]
        for kind, spellings in ("null", ["None"]), ("boolean", ["True", "False"]):
            if any(each.get("type") == kind and not constants(each) for each in branches):
                values.append(f"{lark.any_of(spellings)} {close}")
        return f"({arguments.either([*filter(None, texts), *values])})", field

    def _read_value(self, scanner: Scanner, field: Parameter, sink: Sink) -> Scan[None]:
        """A value streams, unless only its end can tell its type."""
        ends = [self.value.ending.encode()]
        if field.free:
            ends.append(self.value.close.encode())
        initial = yield from scanner.peek()
        if field.bare and not any(initial in _INITIALS.get(kind, _DIGITS) for kind in field.kinds):
            yield from bare_strings.read(scanner, sink, *ends)
        elif not field.bare and initial not in b"NTF":
            yield from scanner.json_until(ends[0], sink)
        else:
            text = bytearray()
            yield from scanner.until(*ends, sink=text.extend)
            sink(_typed(bytes(text), field))


class TypedXmlSyntax(XmlSyntax):
    """DeepSeek's, whose `after_key` opens an attribute that says whether the value is a string."""

    def write(self, key: str, text: str) -> str:
        return super().write(key, _IS_STRING + text)

    def _value(self, arguments: Arguments, node: Any) -> tuple[str, Parameter]:
        values, close = [], lark.literal(self.value.ending)
        for branch in arguments.branches(node):
            only_strings = kinds(branch) == {"string"}
            may_be_bare = only_strings or not assertions(branch)
            if text := may_be_bare and self.value.rule(arguments, branch):
                values.append(f"{lark.literal(_IS_STRING)} {text}")
            if not (text and only_strings):
                values.append(f"{lark.literal(_IS_JSON)} {arguments.value(branch)} {close}")
        return f"({arguments.either(values)})", Parameter()

    def _read_value(self, scanner: Scanner, field: Parameter, sink: Sink) -> Scan[None]:
        is_string, end = _IS_STRING.encode(), self.value.ending.encode()
        if (yield from scanner.until(is_string, _IS_JSON.encode())) == is_string:
            yield from bare_strings.read(scanner, sink, end)
        else:
            yield from scanner.json_until(end, sink)


def _typed(text: bytes, field: Parameter) -> bytes:
    value = _FROM_PYTHON.get(text, text)
    try:
        kind = JSON_TYPES[type(msgspec.json.decode(value))]
    except (msgspec.DecodeError, RecursionError):
        kind = "string"
    is_json = kind in field.kinds and text not in field.enum_strings
    return value if is_json else bare_strings.quoted(text)
