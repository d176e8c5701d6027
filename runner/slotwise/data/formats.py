"""Rows from each kind of file, and JSON lines into each. Every reader and writer streams."""

import sys
from collections.abc import Callable, Collection, Generator, Iterator, Mapping
from functools import partial
from pathlib import Path

from slotwise.data.delimited import read_delimited, write_delimited
from slotwise.data.json_rows import read_json
from slotwise.data.rows import Row, data_error
from slotwise.data.shapes import Shape
from slotwise.data.shards import STDIN, is_pattern, name_of, shards

# Takes a file of JSON lines, the file to write, and columns to have whatever the lines hold.
Writer = Callable[[Path, Path, Mapping[str, Shape]], None]

_NOT_READ = {".xls", ".xlsb", ".ods", ".numbers", ".arrow", ".gz", ".zst", ".bz2", ".xz", ".zip"}


def read_rows(source: Path, wanted: Collection[str] = ()) -> Generator[Row, None, None]:
    """A table's header is the first row that names one of the `wanted` columns."""
    if source == STDIN:
        with open(sys.stdin.fileno(), "rb", closefd=False) as file:
            yield from read_json(name_of(source), file)
        return
    position, several = 0, is_pattern(source)
    for name, path in shards(source):
        for row in _read_file(path, wanted):
            position += 1
            if several:
                broken = row.broken and f"in {name}, {row.broken}"
                row = Row(position, row.source, broken, row.former_source)
            yield row


def writer_for(target: Path) -> Writer | None:
    """None for JSONL."""
    match suffix := target.suffix.lower():
        case ".csv" | ".tsv":
            return partial(write_delimited, "," if suffix == ".csv" else "\t")
        case ".xlsx":
            from slotwise.data.xlsx import write_xlsx

            return write_xlsx
        case ".parquet":
            from slotwise.data.parquet import write_parquet

            return write_parquet
    return None


def _read_file(path: Path, wanted: Collection[str]) -> Iterator[Row]:
    suffix = path.suffix.lower()
    if suffix in (".csv", ".tsv"):
        yield from read_delimited(path, wanted)
    elif suffix in (".xlsx", ".xlsm"):
        from slotwise.data.xlsx import read_xlsx

        yield from read_xlsx(path, wanted)
    elif suffix == ".parquet":
        from slotwise.data.parquet import read_parquet

        yield from read_parquet(path)
    elif suffix in _NOT_READ:
        raise data_error(
            f"{path}: {suffix} is not read; use JSONL, JSON, CSV, TSV, xlsx or Parquet"
        )
    else:
        with path.open("rb") as file:
            yield from read_json(str(path), file)
