"""What Parquet files and `select` share of duckdb: a connection, and rows to and from JSON."""

import glob
from collections.abc import Iterable, Iterator
from pathlib import Path

import duckdb
import msgspec

from slotwise.jobs.formats.shapes import Shapes

Database = duckdb.DuckDBPyConnection


def connect() -> Database:
    """One thread, so that every run gives the rows in the same order."""
    database = duckdb.connect(
        config={
            "autoinstall_known_extensions": False,
            "autoload_known_extensions": False,
            "python_enable_replacements": False,  # or else a table's name finds our variables
            "temp_directory": "",
            "threads": 1,
        }
    )
    # A timestamp must read the same on the machine that resumes the job.
    return database.execute("SET TimeZone = 'UTC'; SET enable_progress_bar = false")


def typed_rows(lines: Path, shapes: Shapes, mixed: str) -> str:
    """A query that reads a file of JSON lines, whose shapes these are."""
    types = shapes.settled(mixed)
    columns = ", ".join(
        f"json_transform(cells[{at}], {literal(msgspec.json.encode(shape).decode())}) "
        f"AS {identifier(name)}"
        for at, (name, shape) in enumerate(zip(_distinct(types), types.values(), strict=True), 1)
    )
    pointers = (literal("/" + name.replace("~", "~0").replace("/", "~1")) for name in types)
    return f"""
        SELECT {columns} FROM (
            SELECT json_extract(json, [{", ".join(pointers)}]) AS cells FROM read_ndjson_objects(
                {pattern(lines)}, hive_partitioning = false,
                maximum_object_size = {max(2 * shapes.longest_bytes, 4 << 20)}
            )
        )
    """


def json_texts(database: Database, query: str) -> Iterator[str]:
    cursor = database.execute(f'SELECT to_json("whole row") FROM ({query}) "whole row"')
    while rows := cursor.fetchmany(256):
        yield from (text for (text,) in rows)


def pattern(path: Path) -> str:
    """duckdb takes every path for a glob."""
    return literal(glob.escape(str(path.absolute())))


def literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]


def _distinct(given: Iterable[str]) -> list[str]:
    """duckdb ignores case. Only the input's names can still clash: see `own_columns`."""
    names: dict[str, str] = {}
    for name in reversed(list(given)):
        while not name or name.lower() in names:
            name = f"input_{name}"
        names[name.lower()] = name
    return list(reversed(names.values()))
