"""Reads and writes Parquet through duckdb."""

import glob
import re
from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import duckdb
import msgspec
from msgspec import Raw

from slotwise.jobs.formats.json_rows import json_row
from slotwise.jobs.formats.shapes import Shape, settled, widened
from slotwise.jobs.rows import Row, decode_columns, job_error

_FILE = "read_parquet(?, hive_partitioning = false)"
_DECIMAL = re.compile(r'("[^"]*")|DECIMAL\(\d+, ?\d+\)')  # but not in a field's name
_GROUP_BYTES = 16 << 20  # duckdb holds a row group in memory
_values = msgspec.json.Decoder(float_hook=float)  # the hook lets 1e400 through
_decode_items = msgspec.json.Decoder(list[Raw]).decode
_NULL = Raw(b"null")
# Takes a value as JSON, and leaves all but its blobs as they are, digit for digit.
_Decoder = Callable[[Raw], object]


def read_parquet(path: Path) -> Iterator[Row]:
    try:
        with _connect() as database:
            described = database.execute(f"DESCRIBE FROM {_FILE}", [_pattern(path)]).fetchall()
            columns = ", ".join(_exact(name, kind) for name, kind, *_ in described)
            read = f'SELECT to_json("whole row") FROM (SELECT {columns} FROM {_FILE}) "whole row"'
            as_text = _object_decoder(
                {name: database.sqltype(kind) for name, kind, *_ in described if "BLOB" in kind}
            )
            cursor = database.execute(read, [_pattern(path)])
            rows = chain.from_iterable(iter(lambda: cursor.fetchmany(256), []))
            for position, (text,) in enumerate(rows, 1):
                row = json_row(position, "it", text)
                if as_text and not row.broken:
                    source = msgspec.json.encode(as_text(Raw(row.source)))
                    row = Row(position, source, former_source=row.source)
                yield row
    except duckdb.Error as error:
        raise job_error(f"{path} cannot be read as Parquet: {_first_line(error)}") from None


def _exact(name: str, kind: str) -> str:
    """Decimals become text, since every reader of JSON rounds a number to a double."""
    column, exact = _identifier(name), _DECIMAL.sub(lambda match: match[1] or "VARCHAR", kind)
    return column if exact == kind else f"CAST({column} AS {exact}) AS {column}"


def _blob_decoder(kind: Any) -> _Decoder | None:
    """For values of this duckdb type, if it has blobs: Spark and Impala store text as BINARY."""
    if kind.id == "blob":
        return _text_of_blob
    if kind.id == "struct":
        return _object_decoder(dict(kind.children))
    if kind.id == "list" and (item := _blob_decoder(kind.child)):
        return lambda raw: [_unless_null(item, each) for each in _decode_items(raw)]
    if kind.id == "map" and (value := _blob_decoder(kind.value)):
        return lambda raw: {k: _unless_null(value, v) for k, v in decode_columns(raw).items()}
    return None


def _object_decoder(kinds: dict[str, Any]) -> _Decoder | None:
    fields = {name: decode for name, kind in kinds.items() if (decode := _blob_decoder(kind))}

    def decoded(raw: Raw) -> object:
        values = decode_columns(raw)
        return values | {name: _unless_null(each, values[name]) for name, each in fields.items()}

    return decoded if fields else None


def _unless_null(decode: _Decoder, raw: Raw) -> object:
    return None if raw == _NULL else decode(raw)


def _text_of_blob(raw: Raw) -> object:
    """duckdb writes a byte as `\\xC3`. A blob that is not UTF-8 stays so."""
    escaped = msgspec.json.decode(raw, type=str).encode()
    try:
        return escaped.decode("unicode_escape").encode("latin-1").decode()
    except UnicodeError:
        return raw


def write_parquet(lines: Path, target: Path) -> None:
    shapes: dict[str, Shape] = {}
    count = longest = 0
    with lines.open("rb") as file:
        for line in file:
            count, longest = count + 1, max(longest, len(line))
            for name, value in _values.decode(line).items():
                shapes[name] = widened(shapes.get(name), value)
    columns = ", ".join(
        f"json_transform(cells[{at}], {_literal(msgspec.json.encode(settled(shape)).decode())}) "
        f"AS {_identifier(name)}"
        for at, (name, shape) in enumerate(zip(_distinct(shapes), shapes.values(), strict=True), 1)
    )
    pointers = (_literal("/" + name.replace("~", "~0").replace("/", "~1")) for name in shapes)
    statement = f"""
        COPY (SELECT {columns} FROM (
            SELECT json_extract(json, [{", ".join(pointers)}]) AS cells FROM read_ndjson_objects(
                {_literal(_pattern(lines))},
                maximum_object_size = {max(2 * longest, 4 << 20)}, hive_partitioning = false
            )
        )) TO {_literal(str(target))} (
            FORMAT parquet, COMPRESSION zstd, USE_TMP_FILE false,
            ROW_GROUP_SIZE {max(2048, _GROUP_BYTES * count // lines.stat().st_size)}
        )
    """
    try:
        with _connect() as database:
            database.execute(statement)
    except duckdb.Error as error:
        raise OSError(f"{_first_line(error)}. The rows are safe in {lines}") from None


def _connect() -> duckdb.DuckDBPyConnection:
    database = duckdb.connect(
        config={
            "autoinstall_known_extensions": False,
            "autoload_known_extensions": False,
            "temp_directory": "",
            "threads": 1,
        }
    )
    # A timestamp must read the same on the machine that resumes the job.
    return database.execute("SET TimeZone = 'UTC'; SET enable_progress_bar = false")


def _distinct(shapes: dict[str, Shape]) -> list[str]:
    """duckdb ignores case. Only the input's names can still clash: see `own_columns`."""
    names: dict[str, str] = {}
    for name in reversed(shapes):
        while not name or name.lower() in names:
            name = f"input_{name}"
        names[name.lower()] = name
    return list(reversed(names.values()))


def _pattern(path: Path) -> str:
    return glob.escape(str(path.absolute()))


def _literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def _identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]
