"""Rows from each kind of file. Every reader streams."""

import sys
from collections.abc import Collection, Generator
from pathlib import Path

from slotwise.jobs.formats.delimited import read_delimited
from slotwise.jobs.formats.json_rows import read_json
from slotwise.jobs.rows import Row, job_error

STDIN = Path("-")
_NOT_READ = {".xls", ".xlsb", ".ods", ".numbers", ".arrow", ".gz", ".zst", ".bz2", ".xz", ".zip"}


def name_of(path: Path) -> str:
    return "standard input" if path == STDIN else str(path)


def read_rows(path: Path, wanted: Collection[str] = ()) -> Generator[Row, None, None]:
    """A table's header is the first row that names one of the `wanted` columns."""
    suffix = path.suffix.lower()
    if path == STDIN:
        with open(sys.stdin.fileno(), "rb", closefd=False) as file:
            yield from read_json(name_of(path), file)
    elif suffix in (".csv", ".tsv"):
        yield from read_delimited(path, wanted)
    elif suffix in (".xlsx", ".xlsm"):
        from slotwise.jobs.formats.xlsx import read_xlsx

        yield from read_xlsx(path, wanted)
    elif suffix == ".parquet":
        from slotwise.jobs.formats.parquet import read_parquet

        yield from read_parquet(path)
    elif suffix in _NOT_READ:
        raise job_error(f"{path}: {suffix} is not read; use JSONL, JSON, CSV, TSV, xlsx or Parquet")
    else:
        with path.open("rb") as file:
            yield from read_json(str(path), file)
