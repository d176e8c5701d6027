"""Pieces of grammars, in llguidance's dialect of Lark."""

import json
from collections.abc import Iterable

from slotwise.text.schema import Schema

# One layout leaves no room for endless white space. A \u escape could respell a declared key.
_LAYOUT = {
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
    "json_allowed_escapes": 'bfnrt"\\',
}


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def any_of(texts: Iterable[str]) -> str:
    return f"({' | '.join(map(literal, texts))})"


def json_value(schema: Schema, lenient: bool = False) -> str:
    """`lenient` skips the keywords that cannot be enforced."""
    options = {**_LAYOUT, "lenient": lenient, "coerce_one_of": lenient}
    return f"%json {json.dumps({**schema, 'x-guidance': options})}"


def grammar(start: str, *rules: str) -> str:
    return "\n".join((f"start: {start}", *rules))
