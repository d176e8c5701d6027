"""The input of a query, made ready to be read by duckdb and by each row's place."""

import os
from array import array
from collections import Counter
from collections.abc import Collection, Generator, Iterable, Iterator
from contextlib import closing
from hashlib import file_digest, sha256
from pathlib import Path

import msgspec

from slotwise.data.parquet import parquet_table, read_parquet
from slotwise.data.rows import Row, data_error
from slotwise.data.shapes import TEXT, Shapes, has_json
from slotwise.data.source import Source
from slotwise.data.sql import identifier, side_by_side, sql_names, typed_rows
from slotwise.data.table import SkippedLines


class StagedInput:
    """Typed columns stay in their Parquet files. The others are copied to a file of JSON lines.

    So are typed columns that hold JSON, which a query then sees as it would in JSONL.
    """

    def __init__(self, source: Source, wanted: Collection[str], folder: Path) -> None:
        self.folder, self.lines, self.shapes = folder, folder / "input", Shapes()
        self._name, self._ends, self._digest = source.name, array("q", [0]), sha256()
        self.skipped = SkippedLines()
        self.typed = typed = source.typed(folder, None)
        self._in_parquet = self._columns_for_duckdb()
        others = [name for name in typed.names if name not in self._in_parquet] if typed else []
        if not typed:
            self._copy(source.read(wanted), None)
        elif others:
            in_files = (row for path in typed.paths for row in read_parquet(path, others))
            self._copy(in_files if source.path else source.read(wanted), others)
        self._types = dict.fromkeys(others, TEXT) | self.shapes.types(exact=False)
        self.names = sql_names(typed.names if typed else self._types)
        self.rows = typed.rows if typed else self.shapes.rows
        if not self.names:
            raise data_error(f"{source.name} has no {'columns' if self.rows else 'rows'}")

    def digest(self) -> str:
        digest = self._digest.copy()
        for path in self.typed.paths if self.typed else ():
            with path.open("rb") as file:
                digest.update(file_digest(file, "sha256").digest())
        return digest.hexdigest()

    @property
    def has_json(self) -> bool:
        return has_json(self._types)

    def is_in_lines(self, name: str) -> bool:
        return name in self._types

    def table(self, read: Collection[str]) -> str:
        """A query for the rows, in which only the columns that are `read` have their values."""
        parts = []
        if types := {name: shape for name, shape in self._types.items() if name in read}:
            parts.append(typed_rows(self.lines, types, self.names, self.shapes.longest_bytes))
        if self.typed and (typed := [name for name in self._in_parquet if name in read]):
            from slotwise.data.arrow_types import beyond_sql

            for name in typed:
                if what := beyond_sql(self.typed.schema.field(name).type):
                    raise data_error(f"column {name!r} has {what}, which a query cannot read")
            listed = ", ".join(map(identifier, typed))
            parts.append(f"SELECT {listed} FROM {parquet_table(self.typed.paths)}")
        columns = (
            identifier(new) if name in read else f"NULL::BOOLEAN AS {identifier(new)}"
            for name, new in self.names.items()
        )
        rows = side_by_side(parts or [f"SELECT NULL FROM range({self.rows})"])
        return f"SELECT {', '.join(columns)} {rows}"

    def lines_at(self, places: Iterable[int]) -> Iterator[bytes]:
        ends = self._ends
        with self.lines.open("rb") as file:
            descriptor = file.fileno()
            for place in places:
                yield os.pread(descriptor, ends[place + 1] - ends[place], ends[place])

    def _columns_for_duckdb(self) -> list[str]:
        if not self.typed:
            return []
        from slotwise.data.arrow_types import is_made_of_json

        uses = Counter(map(str.lower, ["", *self.typed.names]))
        fields = (field for field in self.typed.schema if uses[field.name.lower()] == 1)
        return [field.name for field in fields if not is_made_of_json(field.type)]

    def _copy(self, rows: Generator[Row, None, None], only: Collection[str] | None) -> None:
        with closing(rows), self.lines.open("wb") as file:
            for position, row in enumerate(rows, 1):
                if row.broken:
                    raise data_error(f"row {position} of {self._name} is broken: {row.broken}")
                for name, what in row.unheld.items() if row.unheld else ():
                    if only is None or name in only:
                        raise data_error(
                            f"row {position}, column {name!r}: no type holds all of the column's "
                            f"values, and JSON cannot hold {what}. Drop that column first"
                        )
                if row.skipped:
                    self.skipped.add(row.skipped)
                line, cells = row.source, row.columns
                if only is not None:
                    cells = {name: raw for name, raw in cells.items() if name in only}
                    line = msgspec.json.encode(cells)
                try:
                    self.shapes.add(line := line + b"\n", cells)
                except (msgspec.DecodeError, RecursionError) as error:
                    raise data_error(f"row {position} of {self._name}: {error}") from None
                self._digest.update(line)
                self._ends.append(self._ends[-1] + file.write(line))
