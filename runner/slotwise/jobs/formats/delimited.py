"""Reads CSV and TSV. The standard library's parser lets a bad record fail alone, in its place."""

import csv
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from functools import partial
from itertools import islice, product
from pathlib import Path

from slotwise.jobs.formats.table import SAMPLE_RECORDS, Record, find_header, table_rows
from slotwise.jobs.rows import MAX_ROW_CHARS, Row, excerpt


def read_delimited(path: Path, wanted: Collection[str]) -> Iterator[Row]:
    csv.field_size_limit(MAX_ROW_CHARS)
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:

        def fit(dialect: tuple[str, bool]) -> tuple[int, bool, int, bool]:
            file.seek(0)
            if not (sample := list(islice(_records(file, *dialect), SAMPLE_RECORDS))):
                return 0, False, 0, False
            at = find_header(sample, wanted)
            tidy = not any(cell.startswith(" ") for cell in sample[at].cells)
            width = len(sample[at].cells)
            even = sum(len(record.cells) == width and not record.broken for record in sample[at:])
            return sample[at].wanted_in(wanted), width > 1, even, tidy

        delimiters = "\t,;|" if path.suffix.lower() == ".tsv" else ",;\t|"
        dialect = max(product(delimiters, (False, True)), key=fit)
        file.seek(0)
        records = _records(file, *dialect)
        yield from table_rows(str(path), list(islice(records, SAMPLE_RECORDS)), records, wanted)


def _records(file: Iterable[str], delimiter: str, spaced: bool) -> Iterator[Record]:
    parse = partial(csv.reader, delimiter=delimiter, skipinitialspace=spaced, strict=True)
    unread, put_back, taken = iter(file), deque[str](), list[str]()

    def lines() -> Iterator[str]:
        while line := put_back.popleft() if put_back else next(unread, ""):
            taken.append(line)
            yield line

    number, reader = 1, parse(lines())
    while True:
        try:
            record = Record(f"line {number}", next(reader))
        except StopIteration:
            return
        except csv.Error:
            # A stray quote swallows the lines after it. They are read again.
            put_back.extendleft(reversed(taken[1:]))
            del taken[1:]
            reader = parse(lines())
            line = taken[0].rstrip("\n")
            # Many programs write TSV with no quoting at all.
            broken = None if delimiter == "\t" else f"has an unmatched quote: {excerpt(line)}"
            record = Record(f"line {number}", line.split(delimiter), broken)
        number += len(taken)
        taken.clear()
        if record.filled:
            yield record
