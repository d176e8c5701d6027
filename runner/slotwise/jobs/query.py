"""Runs the query of `slotwise select` in duckdb, which may touch no file of the user's."""

import re
from collections.abc import Callable, Collection, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import Any

import duckdb
import msgspec
from msgspec import Raw

from slotwise.data.formats import writer_for
from slotwise.data.json_rows import json_row
from slotwise.data.parquet import copy_to_parquet, parquet_table
from slotwise.data.rows import counted, decode_columns, escape_breaks
from slotwise.data.shapes import MIXED, Shapes
from slotwise.data.shards import STDIN, shards
from slotwise.data.source import Source
from slotwise.data.sql import (
    Database,
    connect,
    identifier,
    json_texts,
    literal,
    typed_rows,
)
from slotwise.jobs.errors import job_error
from slotwise.jobs.output import digest_of

# The same on every machine, since what spills to disk may come back in another order.
MEMORY_LIMIT = "512MiB"
_DECIMAL = re.compile(r"DECIMAL\(\d+, ?\d+\)")
_decode_items = msgspec.json.Decoder(list[Raw]).decode


@dataclass(frozen=True)
class StagedInput:
    sql: str  # gives its rows
    digest: str
    optional_fields: Collection[str] = ()  # see `Shapes`


def stage(source: Source, wanted: Collection[str], folder: Path) -> StagedInput:
    """Parquet keeps its own types. Other rows are copied, as every command reads them."""
    if source.path and source.path != STDIN and source.path.suffix.lower() == ".parquet":
        paths = [path for _, path in shards(source.path)]
        sql = f"FROM {parquet_table(paths)}"
        # The reader of rows words the error of a damaged file, and makes text of blobs.
        with connect() as database, suppress(duckdb.Error):
            if not any("BLOB" in str(kind) for kind in database.sql(sql).types):
                return StagedInput(sql, " ".join(map(digest_of, paths)))
    shapes, digest, lines = Shapes(), sha256(), folder / "input"
    with closing(source.read(wanted)) as rows, lines.open("wb") as file:
        for row in rows:
            if row.broken:
                raise job_error(f"row {row.position} of {source.name} is broken: {row.broken}")
            try:
                shapes.add(line := row.source + b"\n")
            except (msgspec.DecodeError, RecursionError) as error:
                raise job_error(f"row {row.position} of {source.name}: {error}") from None
            digest.update(line)
            file.write(line)
    if not shapes.settled(MIXED):
        raise job_error(f"{source.name} has no {'columns' if shapes.rows else 'rows'}")
    return StagedInput(typed_rows(lines, shapes, MIXED), digest.hexdigest(), shapes.optional_fields)


class Query:
    """Another thread may watch `state` while it runs."""

    def __init__(self, sql: str) -> None:
        self._sql, self.state = _without_semicolon(sql), "Running the query"
        try:
            with connect() as database:
                kinds = [statement.type for statement in database.extract_statements(sql)]
                if kinds != [duckdb.StatementType.SELECT]:
                    raise job_error("the query must be one SELECT, as in 'SELECT * FROM input'")
                tree = _value(database, f"SELECT json_serialize_sql({literal(sql)})")
        except duckdb.Error as error:
            raise _failure(error) from None
        self.columns = set(_column_names(msgspec.json.decode(tree)))

    def run(self, staged: StagedInput, draft: Path) -> int:
        """Writes `draft` in the format of its name, and counts its rows. Its folder is scratch."""
        try:
            # Some work cannot spill, such as one list of all rows. That gets the machine's memory.
            with suppress(duckdb.OutOfMemoryException):
                return self._run(staged, draft, f"SET memory_limit = '{MEMORY_LIMIT}'")
            return self._run(staged, draft, "RESET memory_limit")
        except duckdb.Error as error:
            raise _failure(error) from None

    def _run(self, staged: StagedInput, draft: Path, memory: str) -> int:
        with connect() as database:
            folder = literal(str(draft.parent))
            database.execute(f"""
                {memory}; SET temp_directory = {folder};
                CREATE TABLE input AS {staged.sql};
                SET allowed_directories = [{folder}]; SET enable_external_access = false;
                SET lock_configuration = true; SELECT setseed(0)
            """).fetchall()
            decimals = _DECIMAL.findall(str(database.table("input").types))
            result = database.sql(self._sql)
            _check_names(result.columns)
            result.create("result")
            rows: int = _value(database, "SELECT count(*) FROM result")
            self.state = f"Writing {counted(rows)}"
            if draft.suffix.lower() == ".parquet":
                _write_parquet(database, draft)
            else:
                write, lines = writer_for(draft), draft.with_name("lines")
                _write_lines(database, lines if write else draft, staged.optional_fields, decimals)
                if write:
                    write(lines, draft, dict.fromkeys(result.columns))
        return rows


def _without_semicolon(sql: str) -> str:
    """The statement becomes a part of another."""
    data = sql.encode()
    ends = (at for at, _ in duckdb.tokenize(sql) if at and data[at : at + 1] == b";")
    return data[: next(ends, None)].decode()


def _failure(error: duckdb.Error) -> Exception:
    if isinstance(error, duckdb.PermissionException):
        return job_error("the query may read only the table `input`, and can write no file")
    return job_error(f"the query failed: {str(error).strip()}")


def _value(database: Database, sql: str) -> Any:
    return database.execute(sql).fetchall()[0][0]


def _column_names(tree: object) -> Iterator[str]:
    """By these the header of a CSV file or a sheet is known."""
    if isinstance(tree, dict):
        yield from tree.get("column_names", [])[-1:]
        tree = list(tree.values())
    if isinstance(tree, list):
        for branch in tree:
            yield from _column_names(branch)


def _check_names(names: list[str]) -> None:
    folded = [name.lower() for name in names]
    for name in names:
        if folded.count(name.lower()) > 1:
            raise job_error(
                f"the query gives two columns named {name!r}. Rename one with AS, "
                f"or put one in the other's place: SELECT * REPLACE (... AS {name})"
            )


def _write_parquet(database: Database, draft: Path) -> None:
    def stored(value: str, kind: Any) -> str:
        if str(kind) == MIXED:
            return f"({value} ->> '$')"  # text, as in every command's Parquet
        # The type of a sum, which duckdb would store as a double.
        return f"CAST({value} AS BIGINT)" if kind.id == "hugeint" else value

    size = "SELECT max(strlen(to_json(each))) FROM (FROM result USING SAMPLE 256) each"
    copy_to_parquet(database, _converted_rows(database, stored), draft, _value(database, size) or 1)


def _write_lines(
    database: Database, path: Path, optional_fields: Collection[str], decimals: Collection[str]
) -> None:
    def exact(value: str, kind: Any) -> str:
        """The input's decimals are text, as in every command. The query's own 0.5 is a number."""
        return f"CAST({value} AS VARCHAR)" if str(kind) in decimals else value

    with path.open("wb") as file:
        for position, text in enumerate(json_texts(database, _converted_rows(database, exact)), 1):
            if (row := json_row(position, "it", text)).broken:
                raise job_error(f"row {position} of the result cannot be written: {row.broken}")
            line = row.source
            if optional_fields:
                line = msgspec.json.encode(
                    {name: _pruned(raw, optional_fields) for name, raw in row.columns.items()}
                )
            file.write(escape_breaks(line) + b"\n")


def _pruned(raw: Raw, optional_fields: Collection[str]) -> object:
    """SQL gives each object the fields of all the others, as nulls. They are taken out again."""
    if b":null" not in (text := bytes(raw)) or text.startswith(b'"'):
        return raw
    if text.startswith(b"["):
        return [_pruned(item, optional_fields) for item in _decode_items(raw)]
    return {
        name: _pruned(value, optional_fields)
        for name, value in decode_columns(raw).items()
        if name not in optional_fields or bytes(value) != b"null"
    }


def _converted_rows(database: Database, convert: Callable[[str, Any], str]) -> str:
    """The result, with `convert` applied to the SQL and the type of each value, however deep."""

    def converted(value: str, kind: Any, depth: int) -> str:
        if kind.id == "list":
            item = f"item_{depth}"
            new = converted(item, kind.child, depth + 1)
            return value if new == item else f"[{new} FOR {item} IN {value}]"
        if kind.id == "struct":
            old = {name: f"{value}[{literal(name)}]" for name, _ in kind.children if name}
            fields = {n: converted(old[n], each, depth) for n, each in kind.children if n}
            packed = ", ".join(f"{literal(name)}: {each}" for name, each in fields.items())
            return value if fields == old else f"if({value} IS NULL, NULL, {{{packed}}})"
        return convert(value, kind)

    result = database.table("result")
    columns = zip(map(identifier, result.columns), result.types, strict=True)
    listed = ", ".join(f"{converted(name, kind, 0)} AS {name}" for name, kind in columns)
    return f"SELECT {listed} FROM result"
