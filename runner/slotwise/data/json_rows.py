"""Reads JSON Lines, or one array of objects."""

import codecs
import io
import re
from collections.abc import Iterator
from functools import partial
from typing import IO

import msgspec

from slotwise.data.rows import MAX_ROW_CHARS, Row, data_error, decode_columns, excerpt

_CHUNK_CHARS = 1 << 16
_SHAPE = "JSONL has one JSON object on each line"
_STRING = r'"(?:[^"\\]++|\\.)*+"'
_MARKS = re.compile(_STRING + r'|["\[\]{},]', re.DOTALL)
_NON_FINITE = re.compile(f"({_STRING})|-?NaN|(Infinity)")
# Too large for a double, so that it reads as infinity and is still JSON.
INFINITY = "1e999"
# Any sound escape, or else half of a surrogate pair.
_HALF_PAIR = re.compile(
    r"(\\u[dD][89abAB]..\\u[dD][c-fC-F]..)|\\u[dD][89a-fA-F][0-9a-fA-F]{2}|(\\.)"
)


def read_json(name: str, file: io.BufferedReader) -> Iterator[Row]:
    array = file.peek(_CHUNK_CHARS).removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"[")
    # Bad bytes are carried as far as their row, which then fails alone.
    with io.TextIOWrapper(file, encoding="utf-8-sig", errors="surrogateescape") as text:
        for position, (line, item) in enumerate((_items if array else _lines)(name, text), 1):
            yield json_row(position, f"line {line}", item, one_line=not array)


def json_row(position: int, where: str, text: str, one_line: bool = True) -> Row:
    try:
        if len(text) < MAX_ROW_CHARS:
            source, columns = _checked(text)
            if not one_line:
                return Row(position, msgspec.json.format(source, indent=-1))
            row = Row(position, source)
            row.columns = columns
            return row
        cause = f"is over {MAX_ROW_CHARS:,} characters long"
    except (UnicodeError, msgspec.DecodeError, RecursionError) as error:
        if isinstance(error, UnicodeError) or "\0" in text:
            cause = "is not UTF-8 text (UTF-16, Latin-1 or binary?); save the file as UTF-8"
        elif text.startswith("{"):
            cause = f"has broken JSON in {excerpt(text)}: {error}"
        else:
            cause = f"has {excerpt(text)}, which is not a JSON object"
            cause += " (a table must be named .csv or .tsv)" * (position == 1 and one_line)
    return Row(position, text.encode(errors="surrogateescape"), f"{where} {cause}")


def non_finite_columns(text: str) -> list[str]:
    """Those of a sound row that have NaN or Infinity in them."""
    if "NaN" not in text and "Infinity" not in text:
        return []
    zeros, ones = (decode_columns(_NON_FINITE.sub(partial(_kept_or, n), text)) for n in "01")
    return [name for name in zeros if zeros[name] != ones[name]]


def _kept_or(number: str, match: re.Match[str]) -> str:
    return match[1] or number


def _checked(text: str) -> tuple[bytes, dict[str, msgspec.Raw]]:
    try:
        return (source := text.encode()), decode_columns(source)
    except msgspec.DecodeError:
        pass
    # Python and duckdb write these, which JSON lacks. NaN is pandas's missing value.
    text = _NON_FINITE.sub(lambda match: match[1] or (INFINITY if match[2] else "null"), text)
    # Text that was cut inside an emoji. The half that is left is no character.
    source = _HALF_PAIR.sub(lambda match: match[1] or match[2] or "\ufffd", text).encode()
    return source, decode_columns(source)


def _lines(name: str, file: IO[str]) -> Iterator[tuple[int, str]]:
    number, first = 0, True
    while line := file.readline(MAX_ROW_CHARS):
        number += 1
        rest = line
        while len(rest) == MAX_ROW_CHARS and not rest.endswith("\n"):
            rest = file.readline(MAX_ROW_CHARS)
        # Files joined with cat keep their byte-order marks.
        if text := line.lstrip("\ufeff").strip() if rest is line else line:
            if first and text[0] == "{" and text[-1] in "{[":
                raise data_error(f"{name} spreads an object over lines, but {_SHAPE} (see jq -c)")
            first = False
            yield number, text


def _items(name: str, file: IO[str]) -> Iterator[tuple[int, str]]:
    """Cuts the array at its own commas, so that one item is in memory at a time."""
    text, line, depth, closed = "", 1, 0, False
    start = at = 0  # of the item, and of what is not yet scanned
    while not closed and len(text) - start < MAX_ROW_CHARS:
        if not (chunk := file.read(max(_CHUNK_CHARS, len(text) - start))):
            break
        text, start, at = text[start:] + chunk, 0, at - start
        for match in _MARKS.finditer(text, at):
            if (mark := match[0]) == '"':  # the string ends in a later chunk
                break
            at = match.end()
            depth += (mark in "[{") - (mark in "]}")
            closed = depth == 0
            if closed or (depth == 1 and mark in "[,"):
                gap = text[start : match.start()]
                if item := gap.strip():
                    yield line + gap.count("\n", 0, gap.index(item[0])), item
                line, start = line + gap.count("\n"), at
            if closed:
                break
    if not closed:
        raise data_error(f"{name}: the JSON array is cut short or lacks a quote, after line {line}")
    if (text[start:] + file.read(_CHUNK_CHARS)).strip():
        raise data_error(f"{name}: more follows the JSON array that ends on line {line}; {_SHAPE}")
