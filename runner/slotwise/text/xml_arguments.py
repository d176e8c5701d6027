"""Qwen's `<parameter=key>` arguments. A string is written bare, and all else as JSON."""

import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec

from slotwise.text import lark
from slotwise.text.arguments import Arguments
from slotwise.text.scanner import Scan, Scanner, Sink
from slotwise.text.schema.strings import as_full_match
from slotwise.text.schema.tree import Schema, assertions


def _not_starting_with(text: str) -> str:
    """A regex for the strings that have no `<` and do not start with `text`."""
    ends_or_differs = f"|[^<{text[0]}][^<]*"
    if len(text) == 1:
        return ends_or_differs
    return f"{ends_or_differs}|{text[0]}({_not_starting_with(text[1:])})"


_OPEN, _CLOSE = "<parameter=", "</parameter>"
TEXT_RULE = r"text[lazy]: /(?s:.*)<\/parameter>/"
# Text without the closing tag. Written with `~`, it would use up llguidance's work limit.
_UNCLOSED = "/[^<]*(<({}))*/".format(_not_starting_with(_CLOSE[1:]).replace("/", r"\/"))

_KEY = re.compile(r"[^<>\n]+")
_ESCAPED = re.compile(rb'["\\\x00-\x1f]')
_JSON_TYPES = {
    str: "string",
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
}
_INITIALS = {"null": b"nN", "boolean": b"tfTF", "array": b"[", "object": b"{"}
_DIGITS = b"-0123456789"
# Qwen's own templates print these as Python does, so its models have learnt to.
_FROM_PYTHON = {b"None": b"null", b"True": b"true", b"False": b"false"}
_STRING = {"type", "minLength", "maxLength", "pattern", "allOf"}


class XmlParameter(NamedTuple):
    """How to read a parameter's text."""

    # Text that is JSON of one of these types is taken as such.
    kinds: frozenset[str] = frozenset()
    # It may be a string, written without quotes.
    bare: bool = False
    # These stay strings even if they look like another type.
    enum_strings: frozenset[bytes] = frozenset()
    # Free text also ends at a closing tag that has no line of its own.
    free: bool = False


# By parameter name. "" stands for every undeclared parameter.
Fields = Mapping[str, XmlParameter]


def rule(arguments: Arguments) -> tuple[str, Fields] | None:
    """None if the properties cannot be enforced one by one."""
    root, *others = list(arguments.branches(arguments.root)) or [{}]
    keys = arguments.keys_of(root)
    if others or keys is None or not all(map(_KEY.fullmatch, keys)):
        return None
    openings = {key: lark.literal(f"{_OPEN}{key}>\n") for key in keys}
    if (undeclared := root.get("additionalProperties", True)) is not False:
        taken = f" & ~({' | '.join(openings.values())})" if keys else ""
        openings[""] = arguments.named(rf"/{_OPEN}[^<>\n]+>\n/{taken}", terminal=True)
    entries, fields = {}, {}
    for key, opening in openings.items():
        value, fields[key] = _value(arguments, keys.get(key, undeclared))
        entries[key] = rf'{opening} {value} "\n"'
    other = entries.pop("", "")
    return arguments.members(entries, root.get("required", ()), other, ""), fields


def read(scanner: Scanner, fields: Fields, sink: Sink) -> Scan[None]:
    yield from scanner.skip_space()
    if scanner.unread.startswith(b"{"):
        yield from scanner.json_object(sink)
        return
    sink(b"{")
    separator = ""
    while (yield from scanner.until(_OPEN.encode(), b"</function>")) == _OPEN.encode():
        key = (yield from scanner.word(b">\n")).decode()
        sink(f"{separator}{json.dumps(key, ensure_ascii=False)}: ".encode())
        yield from _read_value(scanner, fields[key if key in fields else ""], sink)
        separator = ", "
    sink(b"}")


def _value(arguments: Arguments, node: Any) -> tuple[str, XmlParameter]:
    """The expression for a parameter's value and its closing tag."""
    branches = list(arguments.branches(node))
    texts = [_bare(arguments, each) for each in branches if "string" in _kinds(each)]
    kinds = frozenset(kind for each in branches for kind in _kinds(each)) - {"string"}
    # Free text that looks like a number or a list is read as one, which no grammar has checked.
    exact = kinds <= {"null", "boolean"} or any(not assertions(each) for each in branches)
    close = lark.literal(f"\n{_CLOSE}")
    if None in texts or (texts and not exact and not arguments.lenient):
        return f"{arguments.value(node)} {close}", XmlParameter()
    constants = [each for branch in branches for each in _constants(branch) or ()]
    strings = frozenset(each.encode() for each in constants if isinstance(each, str))
    field = XmlParameter(kinds, bool(texts), strings)
    if "text" in texts:
        return "text", field._replace(free=True)
    values = [f"{arguments.value(b)} {close}" for b in branches if "string" not in _kinds(b)]
    for kind, spellings in ("null", ["None"]), ("boolean", ["True", "False"]):
        if any(each.get("type") == kind and not _constants(each) for each in branches):
            values.append(f"{lark.any_of(spellings)} {close}")
    return f"({arguments.either([*filter(None, texts), *values])})", field


def _bare(arguments: Arguments, node: Schema) -> str | None:
    """The expression for a branch that takes strings, if they can be written without quotes."""
    keywords = assertions(node, arguments.lenient)
    if (constants := _constants(node)) is not None:
        texts = [each if isinstance(each, str) else json.dumps(each) for each in constants]
        alone = keywords - {"type"} in ({"enum"}, {"const"}) or arguments.lenient
        if not alone or any(_CLOSE in each for each in texts):
            return None
        return lark.any_of(f"{each}\n{_CLOSE}" for each in texts)
    parts = [node, *node.get("allOf", ())]
    simple = all(isinstance(each, dict) and each.keys() == {"pattern"} for each in parts[1:])
    if not simple or not keywords.isdisjoint(("$ref", "anyOf", "oneOf")):
        return "text" if arguments.lenient and node.get("type") == "string" else None
    patterns = [as_full_match(each["pattern"]) for each in parts if "pattern" in each]
    if not arguments.lenient and (None in patterns or not keywords <= _STRING):
        return None
    limits = [lark.regex(each, ascii_classes="dw") for each in patterns if each is not None]
    if keywords & {"minLength", "maxLength"}:
        most = f"{node['maxLength']:d}" if "maxLength" in node else ""
        limits.append(f"/(?s:.{{{node.get('minLength', 0):d},{most}}})/")
    if not limits:
        return "text"
    body = " & ".join([*limits, _UNCLOSED])
    return arguments.named(f"({body}) " + lark.literal(f"\n{_CLOSE}"), terminal=True)


def _constants(node: Schema) -> list[object] | None:
    listed = [node["const"]] if "const" in node else node.get("enum")
    kinds = _declared_kinds(node)
    return listed and [each for each in listed if _JSON_TYPES[type(each)] in kinds]


def _kinds(node: Schema) -> set[str]:
    if (constants := _constants(node)) is not None:
        return {_JSON_TYPES[type(each)] for each in constants}
    return _declared_kinds(node)


def _declared_kinds(node: Schema) -> set[str]:
    declared = node.get("type", "object" if "properties" in node else list(_JSON_TYPES.values()))
    kinds = set(declared) if isinstance(declared, list) else {declared}
    return kinds | {"integer"} if "number" in kinds else kinds


def _read_value(scanner: Scanner, field: XmlParameter, sink: Sink) -> Scan[None]:
    """A value streams, unless only its end can tell its type."""
    ends = [f"\n{_CLOSE}".encode()]
    if field.free:
        ends.append(_CLOSE.encode())
    while not scanner.unread:
        yield
    initial = scanner.unread[:1]
    if field.bare and not any(initial in _INITIALS.get(kind, _DIGITS) for kind in field.kinds):
        sink(b'"')
        yield from scanner.until(*ends, sink=lambda text: sink(_escaped(text)))
        sink(b'"')
    elif not field.bare and initial not in b"NTF":
        yield from scanner.until(*ends, sink=sink)
    else:
        text = bytearray()
        yield from scanner.until(*ends, sink=text.extend)
        sink(_typed(bytes(text), field))


def _typed(text: bytes, field: XmlParameter) -> bytes:
    value = _FROM_PYTHON.get(text, text)
    try:
        kind = _JSON_TYPES[type(msgspec.json.decode(value))]
    except (msgspec.DecodeError, RecursionError):
        kind = "string"
    is_json = kind in field.kinds and text not in field.enum_strings
    return value if is_json else b'"%s"' % _escaped(text)


def _escaped(text: bytes) -> bytes:
    return _ESCAPED.sub(lambda match: json.dumps(match[0].decode())[1:-1].encode(), text)
