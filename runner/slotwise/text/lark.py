"""Pieces of grammars, in llguidance's dialect of Lark."""

import json
from collections.abc import Iterable

from llguidance import regex_to_lark

from slotwise.text.schema import Schema

# One layout leaves no room for endless white space. A \u escape could respell a declared key.
_LAYOUT = {
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
    "json_allowed_escapes": 'bfnrt"\\',
}
# Some models write calls without the spaces. Denied `","`, they might leave out optional arguments.
CALL_COMMA, CALL_COLON = ", ?", ": ?"
# Some models write all that is not ASCII so.
_ANY_ESCAPES = {"json_allowed_escapes": 'bfnrtu"\\', "json_allow_general_unicode_escapes": True}


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def any_of(texts: Iterable[str]) -> str:
    return f"({' | '.join(map(literal, texts))})"


def regex(pattern: str, ascii_classes: str = "d") -> str:
    return f"/{regex_to_lark(pattern, ascii_classes)}/"


def json_value(schema: Schema, lenient: bool = False, in_call: bool = False) -> str:
    """`lenient` skips the keywords that cannot be enforced."""
    options = {**_LAYOUT, "lenient": lenient, "coerce_one_of": lenient}
    if in_call:
        options |= {"item_separator": CALL_COMMA, "key_separator": CALL_COLON}
    if lenient and schema.get("type") == "string" and "pattern" not in schema:
        options |= _ANY_ESCAPES
    return f"%json {json.dumps({**schema, 'x-guidance': options})}"


def grammar(start: str, *rules: str) -> str:
    return "\n".join((f"start: {start}", *rules))
