"""What Parquet files and `select` share of duckdb: a connection, and pieces of SQL."""

import glob
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import duckdb
import msgspec

from slotwise.data.shapes import Shape

Database = duckdb.DuckDBPyConnection

_PIECE_BYTES = 16 << 20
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


def typed_rows(
    lines: Path, types: Mapping[str, Shape], names: Mapping[str, str], longest_bytes: int
) -> str:
    """A query that reads these columns of a file of JSON lines. `names` are theirs in SQL."""
    # One parse gives all columns but those whose names duckdb cannot tell apart.
    plain = {name: shape for name, shape in types.items() if names[name] == name}

    def transform(json: str, shape: Shape) -> str:
        return f"json_transform({json}, {literal(msgspec.json.encode(shape).decode())})"

    def column(name: str) -> str:
        if name in plain:
            return f"cells[{literal(name)}]"
        pointer = "/" + name.replace("~", "~0").replace("/", "~1")
        return transform(f"json -> {literal(pointer)}", types[name])

    files = ", ".join(map(pattern, _pieces(lines, longest_bytes)))
    return f"""
        SELECT {", ".join(f"{column(name)} AS {identifier(names[name])}" for name in types)}
        FROM (
            SELECT json, {transform("json", plain) if plain else "NULL"} AS cells
            FROM read_ndjson_objects(
                [{files}], hive_partitioning = false,
                maximum_object_size = {max(2 * longest_bytes, 4 << 20)}
            )
        )
    """


def _pieces(lines: Path, longest_bytes: int) -> Iterator[Path]:
    """duckdb reads 2,048 lines at once, however long they are, unless their file ends first."""
    if min(2048 * longest_bytes, lines.stat().st_size) <= 4 * _PIECE_BYTES:
        yield lines
        return
    with lines.open("rb") as file:
        for at, piece in enumerate(iter(lambda: file.readlines(_PIECE_BYTES), [])):
            with (path := Path(f"{lines}.{at}")).open("wb") as copy:
                copy.writelines(piece)
            yield path


def side_by_side(queries: Iterable[str]) -> str:
    """The columns of queries whose rows are in the same order."""
    return "FROM " + " POSITIONAL JOIN ".join(f"({query})" for query in queries)


def only_value(database: Database, sql: str) -> Any:
    return database.execute(sql).fetchall()[0][0]


def parts_of(kind: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """A duckdb type and all the types in it, each with the name of its field."""
    yield name, kind
    if kind.id in ("list", "array", "map"):
        for _, child in kind.children[: 2 if kind.id == "map" else 1]:
            yield from parts_of(child, name)
    elif kind.id == "struct":
        for field, child in kind.children:
            yield from parts_of(child, field)


def pattern(path: Path) -> str:
    """duckdb takes every path for a glob."""
    return literal(glob.escape(str(path.absolute())))


def literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]


def sql_names(given: Iterable[str]) -> dict[str, str]:
    """The name of each column in duckdb, which ignores case and has no empty name."""
    names: dict[str, tuple[str, str]] = {}
    for own in reversed(list(given)):
        name = own
        while not name or name.lower() in names:
            name = f"input_{name}"
        names[name.lower()] = own, name
    return dict(reversed(names.values()))
