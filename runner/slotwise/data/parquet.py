"""Reads and writes Parquet through duckdb."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import duckdb
import msgspec
from msgspec import Raw

from slotwise.data.json_rows import json_row
from slotwise.data.rows import Row, data_error, decode_columns
from slotwise.data.shapes import TEXT, Shape, Shapes
from slotwise.data.sql import (
    Database,
    connect,
    first_line,
    identifier,
    json_texts,
    literal,
    pattern,
    typed_rows,
)

_DECIMAL = re.compile(r'("[^"]*")|DECIMAL\(\d+, ?\d+\)')  # but not in a field's name
_GROUP_BYTES = 16 << 20  # duckdb holds a row group in memory
_decode_items = msgspec.json.Decoder(list[Raw]).decode
_NULL = Raw(b"null")
# Takes a value as JSON, and leaves all but its blobs as they are, digit for digit.
_Decoder = Callable[[Raw], object]


def read_parquet(path: Path) -> Iterator[Row]:
    file = parquet_table([path])
    try:
        with connect() as database:
            described = database.execute(f"DESCRIBE FROM {file}").fetchall()
            columns = ", ".join(_exact(name, kind) for name, kind, *_ in described)
            as_text = _object_decoder(
                {name: database.sqltype(kind) for name, kind, *_ in described if "BLOB" in kind}
            )
            texts = json_texts(database, f"SELECT {columns} FROM {file}")
            for position, text in enumerate(texts, 1):
                row = json_row(position, "it", text)
                if as_text and not row.broken:
                    source = msgspec.json.encode(as_text(Raw(row.source)))
                    row = Row(position, source, former_source=row.source)
                yield row
    except duckdb.Error as error:
        raise data_error(f"{path} cannot be read as Parquet: {first_line(error)}") from None


def parquet_table(paths: Iterable[Path]) -> str:
    files = ", ".join(map(pattern, paths))
    return f"read_parquet([{files}], hive_partitioning = false, union_by_name = true)"


def _exact(name: str, kind: str) -> str:
    """Decimals become text, since every reader of JSON rounds a number to a double."""
    column, exact = identifier(name), _DECIMAL.sub(lambda match: match[1] or "VARCHAR", kind)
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


def write_parquet(lines: Path, target: Path, types: Mapping[str, Shape] = {}) -> None:
    shapes = Shapes(types)
    with lines.open("rb") as file:
        for line in file:
            shapes.add(line)
    rows = typed_rows(lines, shapes, TEXT)
    try:
        with connect() as database:
            copy_to_parquet(database, rows, target, shapes.size_bytes / shapes.rows)
    except duckdb.Error as error:
        raise OSError(first_line(error)) from None


def copy_to_parquet(database: Database, query: str, target: Path, row_bytes: float) -> None:
    database.execute(f"""
        COPY ({query}) TO {literal(str(target))} (
            FORMAT parquet, COMPRESSION zstd, USE_TMP_FILE false,
            ROW_GROUP_SIZE {max(2048, int(_GROUP_BYTES / row_bytes))}
        )
    """)
