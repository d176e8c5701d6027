"""What Parquet files and `select` share of duckdb: a connection, and rows to and from JSON."""

import glob
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import duckdb
import msgspec

from slotwise.data.shapes import Shape, Shapes

Database = duckdb.DuckDBPyConnection

_CONFIG: dict[str, Any] = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_enable_replacements": False,  # or else a table's name finds our variables
    "temp_directory": "",
    "threads": 1,
}


@contextmanager
def connect() -> Iterator[Database]:
    """One thread, so that every run gives the rows in the same order."""
    with duckdb.connect(config=_CONFIG) as database:
        try:
            # A timestamp must read the same on the machine that resumes the job.
            yield database.execute("SET TimeZone = 'UTC'; SET enable_progress_bar = false")
        except RuntimeError as error:
            # duckdb raises this in place of whatever a signal's handler has raised.
            if error.args == ("Query interrupted",):
                database.interrupt()
                raise KeyboardInterrupt from None
            raise


def typed_rows(lines: Path, shapes: Shapes, mixed: str) -> str:
    """A query that reads a file of JSON lines, whose shapes these are."""
    types = shapes.settled(mixed)
    names = dict(zip(types, _distinct(types), strict=True))
    # One parse gives all columns but those whose names duckdb cannot tell apart.
    plain = {name: shape for name, shape in types.items() if names[name] == name}

    def transform(json: str, shape: Shape) -> str:
        return f"json_transform({json}, {literal(msgspec.json.encode(shape).decode())})"

    def column(name: str) -> str:
        if name in plain:
            return f"cells[{literal(name)}]"
        pointer = "/" + name.replace("~", "~0").replace("/", "~1")
        return transform(f"json -> {literal(pointer)}", types[name])

    return f"""
        SELECT {", ".join(f"{column(name)} AS {identifier(new)}" for name, new in names.items())}
        FROM (
            SELECT json, {transform("json", plain) if plain else "NULL"} AS cells
            FROM read_ndjson_objects(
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
