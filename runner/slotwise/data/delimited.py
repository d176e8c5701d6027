"""Reads and writes CSV and TSV.

The standard library's parser lets a bad record fail alone, in its place.
"""

import csv
import io
import re
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import partial
from itertools import product
from pathlib import Path
from typing import NamedTuple

from msgspec import Raw

from slotwise.data.cells import cell_rows, unescaped
from slotwise.data.rows import MAX_ROW_CHARS, Row, excerpt
from slotwise.data.shapes import Shape
from slotwise.data.table import TableRecord, find_header, sample_of, table_rows

# A spreadsheet runs a cell that begins so, unless an apostrophe stands before it. Text that has
# apostrophes there already gets one more, so that taking one away always gives the text back.
_FORMULA = re.compile(r"'*(?:\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|[\t\r\n])")
_NUMBER = re.compile(r"[+-]?[0-9]+(\.[0-9]+)?([eE][+-]?[0-9]+)?")
# How the files written here begin: a byte-order mark, and every name in quotes.
_OWN_HEADER = re.compile(rb'\xef\xbb\xbf(?:"(?:[^"]|"")*+"[,\t]?)++\r?\n')


class _Span(NamedTuple):
    """The lines of one record. It has no cells if its quotes do not parse."""

    number: int
    lines: list[str]
    cells: list[str] | None


def read_delimited(
    name: str, file: io.BufferedReader, wanted: Collection[str], prefers_tabs: bool
) -> Iterator[Row]:
    is_own = bool(_OWN_HEADER.match(file.read(1 << 20)))
    rows = _read(name, file, wanted, "\t,;|" if prefers_tabs else ",;\t|", is_own)
    # In another program's file, an apostrophe is the user's text.
    return unescaped(rows, b"\"'", _unguarded) if is_own else rows


def write_delimited(
    delimiter: str, lines: Path, target: Path, types: Mapping[str, Shape] = {}
) -> None:
    # Without the byte-order mark, Excel takes UTF-8 for the machine's old code page.
    with target.open("w", encoding="utf-8-sig", newline="") as file:
        for cells in cell_rows(lines, types):
            # A row of one null would be a blank line, which readers skip.
            file.write((delimiter.join(map(_written, cells)) or '""') + "\r\n")


def _written(cell: str | Raw | None) -> str:
    if not isinstance(cell, str):
        return "" if cell is None else bytes(cell).decode()
    return _quoted("'" + cell if _FORMULA.match(cell) and not _NUMBER.fullmatch(cell) else cell)


def _unguarded(text: str) -> str:
    return text[1:] if text.startswith("'") and _FORMULA.match(text) else text


def _read(
    name: str, data: io.BufferedReader, wanted: Collection[str], delimiters: str, is_own: bool
) -> Iterator[Row]:
    csv.field_size_limit(MAX_ROW_CHARS)
    with io.TextIOWrapper(data, "utf-8-sig", "surrogateescape", newline="") as file:

        def fit(dialect: tuple[str, bool]) -> tuple[int, bool, int, bool]:
            file.seek(0)
            if not (sample := _sample(_spans(file, *dialect), dialect[0])):
                return 0, False, 0, False
            at = find_header(sample, wanted)
            tidy = not any(cell.startswith(" ") for cell in sample[at].cells)
            width = len(sample[at].cells)
            sound = (record for record in sample[at:] if dialect[0] == "\t" or not record.broken)
            even = sum(len(record.cells) == width for record in sound)
            return sample[at].wanted_in(wanted), width > 1, even, tidy

        delimiter, spaced = max(product(delimiters, (False, True)), key=fit)

        def spans() -> Iterator[_Span]:
            file.seek(0)
            return _spans(file, delimiter, spaced)

        if not (sample := _sample(spans(), delimiter)):
            return
        header = sample[find_header(sample, wanted)]
        strays, signs = _quoting(spans(), header)
        doubt_width = 0 if signs and not strays else len(header.cells)

        def records() -> Iterator[TableRecord]:
            if delimiter == "\t" and strays > signs:  # many programs write TSV with no quoting
                file.seek(0)
                return _unquoted(file, delimiter)
            return _records(spans(), delimiter, doubt_width)

        yield from table_rows(name, records, wanted, is_own)


def _sample(spans: Iterable[_Span], delimiter: str) -> list[TableRecord]:
    return sample_of(_records(spans, delimiter))


def _quoting(spans: Iterable[_Span], header: TableRecord) -> tuple[int, int]:
    """Counts the records with a stray quote, and those that show a writer that escapes quotes."""
    strays = signs = 0
    for number, lines, cells in spans:
        if cells is None:
            strays += 1
        elif '"' in (text := "".join(lines)):
            escaped = any('"' in cell and _quoted(cell) in text for cell in cells)
            named = f"line {number}" == header.where and any(_quoted(c) in text for c in cells if c)
            signs += escaped or named
    return strays, signs


def _quoted(cell: str) -> str:
    return '"' + cell.replace('"', '""') + '"'


def _unquoted(lines: Iterable[str], delimiter: str) -> Iterator[TableRecord]:
    for number, line in enumerate(lines, 1):
        text = line.rstrip("\r\n")
        yield TableRecord(f"line {number}", text.split(delimiter) if text else [])


def _records(spans: Iterable[_Span], delimiter: str, doubt_width: int = 0) -> Iterator[TableRecord]:
    """Lines that quotes join, though each has `doubt_width` cells, fail one by one."""
    edge = re.escape(delimiter)
    whole_cell = re.compile(f'(?<![^{edge}]) *"(?:[^"]|"")*+"(?![^{edge}\\r\\n])')
    for number, lines, cells in spans:
        widths = (whole_cell.sub("", line).count(delimiter) + 1 for line in lines if line.strip())
        if cells is None:
            cause = f"has an unmatched quote: {excerpt(lines[0].rstrip())}"
        elif len(lines) > 1 and set(widths) == {doubt_width}:
            cause = (
                f"is ambiguous: quotes join lines {number} to {number + len(lines) - 1}, yet each "
                'looks like a row. If they are rows, write a cell such as 5" as "5"""; '
                "if they are one, put the header's names in quotes and mend any unmatched quote"
            )
        else:
            yield TableRecord(f"line {number}", cells)
            continue
        for at, line in enumerate(lines, number):
            if line.strip():
                yield TableRecord(f"line {at}", line.rstrip("\r\n").split(delimiter), cause)


def _spans(file: Iterable[str], delimiter: str, spaced: bool) -> Iterator[_Span]:
    parse = partial(csv.reader, delimiter=delimiter, skipinitialspace=spaced, strict=True)
    unread, put_back, taken = iter(file), deque[str](), list[str]()

    def lines() -> Iterator[str]:
        while line := put_back.popleft() if put_back else next(unread, ""):
            taken.append(line)
            yield line

    number, reader = 1, parse(lines())
    while True:
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error:
            # A stray quote swallows the lines after it. They are read again.
            put_back.extendleft(reversed(taken[1:]))
            del taken[1:]
            cells, reader = None, parse(lines())
        yield _Span(number, taken.copy(), cells)
        number += len(taken)
        taken.clear()
