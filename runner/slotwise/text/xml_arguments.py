"""Qwen's `<parameter=key>` arguments. A plain string is written bare, and all else as JSON."""

import json
import re

from slotwise.text import lark
from slotwise.text.scanner import Scan, Scanner, Sink
from slotwise.text.schema import Schema, references

_OPEN, _CLOSE = "<parameter=", "</parameter>"
TEXT_RULE = r"text[lazy]: /(?s:.*)<\/parameter>/"

_NOTES = {"type", "title", "description", "default", "examples"}
_DEFINITIONS = ("$defs", "definitions")
_FLAT = {*_NOTES, *_DEFINITIONS, "properties", "required", "additionalProperties"}
_KEY = re.compile(r"[^<>\n]+")
_ESCAPED = re.compile(rb'["\\\x00-\x1f]')


def rule(schema: Schema, lenient: bool) -> str:
    if not _is_flat(schema):
        return rf'{lark.json_value(schema, lenient)} "\n"'
    shared = {key: schema[key] for key in _DEFINITIONS if key in schema}
    texts, parts = text_keys(schema), ['""']
    for key, field in schema["properties"].items():
        if key not in texts:
            value = lark.json_value(field | shared, lenient) + lark.literal(f"\n{_CLOSE}")
        elif "enum" in field:
            value = lark.any_of(f"{choice}\n{_CLOSE}" for choice in field["enum"])
        else:
            value = "text"
        opening = lark.literal(f"{_OPEN}{key}>\n")
        parts.append(rf'({opening} {value} "\n")' + "?" * (key not in schema.get("required", ())))
    return " ".join(parts)


def text_keys(schema: Schema) -> frozenset[str]:
    fields = schema["properties"] if _is_flat(schema) else {}
    return frozenset(key for key, field in fields.items() if _is_text(field))


def read(scanner: Scanner, texts: frozenset[str], sink: Sink) -> Scan[None]:
    yield from scanner.skip_space()
    if scanner.unread.startswith(b"{"):
        yield from scanner.json_object(sink)
        return
    sink(b"{")
    separator, close = "", _CLOSE.encode()
    while (yield from scanner.until(_OPEN.encode(), b"</function>")) == _OPEN.encode():
        key = (yield from scanner.word(b">\n")).decode()
        sink(f"{separator}{json.dumps(key, ensure_ascii=False)}: ".encode())
        if key in texts:
            sink(b'"')
            yield from scanner.until(b"\n" + close, close, sink=lambda text: sink(_quoted(text)))
            sink(b'"')
        else:
            yield from scanner.until(b"\n" + close, sink=sink)
        separator = ", "
    sink(b"}")


def _is_flat(schema: Schema) -> bool:
    """Whether each property can be enforced alone. If not, the call's body is one JSON object."""
    fields, required = schema.get("properties"), schema.get("required", [])
    return (
        isinstance(fields, dict)
        and schema.keys() <= _FLAT
        and schema.get("additionalProperties", False) is False
        and all(_KEY.fullmatch(key) and isinstance(field, dict) for key, field in fields.items())
        and all(key in fields for key in required)
        and all(each.startswith(("#/$defs/", "#/definitions/")) for each in references(schema))
    )


def _is_text(field: Schema) -> bool:
    choices = field.get("enum", [""])
    plain = choices and all(isinstance(each, str) and _CLOSE not in each for each in choices)
    return bool(plain) and field.get("type") == "string" and field.keys() <= {*_NOTES, "enum"}


def _quoted(text: bytes) -> bytes:
    return _ESCAPED.sub(lambda sign: json.dumps(sign[0].decode())[1:-1].encode(), text)
