"""A Python caller's rows on their way into a job, and back in the form that they came in.

A job sees JSON. The caller's own values never make that trip back, so they keep their types.
"""

import json
import os
import sys
from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import msgspec

from slotwise.data.json_rows import json_row
from slotwise.data.rows import Line, Row, as_named_in, decode_columns, json_line
from slotwise.data.source import Source, as_source
from slotwise_protocol.errors import refusal

_KINDS = "a path, a list of dicts, a pandas or polars frame, or a datasets.Dataset"
_NAME = "the input"
_CHUNK_ROWS = 512
_decode = msgspec.json.Decoder(float_hook=float).decode  # the hook lets 1e400 through


@dataclass(frozen=True)
class JobColumns:
    """Those that a job may write. A row's own column of such a name is renamed to make way."""

    names: tuple[str, ...]
    in_place: str | None = None  # but this one is replaced


@lru_cache(64)
def _split(
    written: JobColumns, own: tuple[str, ...], found: tuple[str, ...]
) -> tuple[dict[str, str], list[str]]:
    """Of a line's columns: the new names of the row's own, and those that the job wrote."""
    taken = {name.lower() for name in written.names}
    in_the_way = sorted((name for name in own if name.lower() in taken), key=len, reverse=True)
    renamed = {}
    for name in (name for name in found if name not in own and name not in written.names):
        if old := next((old for old in in_the_way if name.endswith(f"_{old}")), None):
            renamed[old] = name
    is_new = {name for name in written.names if name not in own or name in renamed}
    if chat := written.in_place:
        is_new.add(as_named_in(own, chat))
    return renamed, [name for name in found if name in is_new]


class CallerRows(ABC):
    @property
    @abstractmethod
    def source(self) -> Source: ...

    @property
    def whole_source(self) -> Source:
        """For `remade`, whose rows have only what the job saw: it refuses what JSON would lose."""
        return self.source

    @abstractmethod
    def joined(self, lines: Iterable[Line], written: JobColumns) -> Any:
        """The rows that have a line, each with the columns that the job wrote in it."""

    def remade(self, rows: Iterable[Row], column_names: Callable[[], list[str]]) -> Any:
        """Other rows, in the same form. `column_names` is for when there are none."""
        return [_decode(row.source) for row in rows]


def caller_rows(rows: object) -> CallerRows:
    if isinstance(rows, str | os.PathLike):
        return _FileRows(Path(rows).expanduser())
    if isinstance(rows, getattr(sys.modules.get("datasets"), "Dataset", ())):
        return _DatasetRows(rows)
    if hasattr(type(rows), "columns"):
        return _FrameRows(rows)
    if isinstance(rows, Mapping | bytes) or not isinstance(rows, Iterable):
        raise refusal("rows", f"give {_KINDS}, not {type(rows).__name__}")
    return _ListRows(list(rows))


@dataclass
class _FileRows(CallerRows):
    path: Path

    @property
    def source(self) -> Source:
        return as_source(self.path)

    def joined(self, lines: Iterable[Line], written: JobColumns) -> Any:
        return [_decode(line) for _, line in lines]


class _MemoryRows(CallerRows):
    @abstractmethod
    def _dicts(self) -> Iterable[Mapping[Any, Any]]: ...

    @property
    def source(self) -> Source:
        def read(wanted: Collection[str]) -> Generator[Row, None, None]:
            used = {name.casefold() for name in wanted}
            for position, values in enumerate(self._dicts(), 1):
                yield _row(position, values, used)

        return Source(_NAME, read)

    @property
    def whole_source(self) -> Source:
        def read(wanted: Collection[str]) -> Generator[Row, None, None]:
            for position, values in enumerate(self._dicts(), 1):
                yield _whole_row(position, values)

        return Source(_NAME, read)


@dataclass
class _ListRows(_MemoryRows):
    rows: list[Any]

    def __post_init__(self) -> None:
        for index, row in enumerate(self.rows):
            if not isinstance(row, Mapping):
                raise refusal(f"rows[{index}]", f"give a dict, not {type(row).__name__}")

    def _dicts(self) -> Iterable[Mapping[Any, Any]]:
        return self.rows

    def joined(self, lines: Iterable[Line], written: JobColumns) -> Any:
        rows = []
        for position, line in lines:
            own, found = self.rows[position - 1], decode_columns(line)
            renamed, new = _split(written, tuple(map(str, own)), tuple(found))
            row = {renamed.get(name, name): value for name, value in own.items()}
            rows.append(row | {name: _decode(found[name]) for name in new})
        return rows


class _TableRows(_MemoryRows):
    """New columns pass through Parquet, which finds a type that holds all of a column's values."""

    names: Sequence[Any]

    @abstractmethod
    def __init__(self, table: Any) -> None: ...

    @abstractmethod
    def _read(self, lines: Path) -> Any: ...

    @abstractmethod
    def _join(self, indexes: Sequence[int], renamed: dict[str, str], new: Any) -> Any:
        """`new` is what `_read` gave, or None."""

    def joined(self, lines: Iterable[Line], written: JobColumns) -> Any:
        own, indexes, all_renamed = tuple(map(str, self.names)), array("q"), {}

        def new_columns() -> Iterator[bytes]:
            for position, line in lines:
                found = decode_columns(line)
                renamed, new = _split(written, own, tuple(found))
                indexes.append(position - 1)
                all_renamed.update(renamed)
                if new:
                    yield json_line({name: found[name] for name in new})

        new = self._table(new_columns())
        return self._join(indexes, all_renamed, new)

    def remade(self, rows: Iterable[Row], column_names: Callable[[], list[str]]) -> Any:
        if (table := self._table(row.source + b"\n" for row in rows)) is not None:
            return table
        nulls = self._table([json_line(dict.fromkeys(column_names()))])
        return type(self)(nulls)._join([], {}, None)

    def _table(self, lines: Iterable[bytes]) -> Any:
        with TemporaryDirectory() as folder:
            with (path := Path(folder, "rows.jsonl")).open("wb") as file:
                file.writelines(lines)
            return self._read(path) if path.stat().st_size else None


class _FrameRows(_TableRows):
    def __init__(self, frame: Any) -> None:
        import narwhals

        try:
            self._frame = narwhals.from_native(frame, eager_only=True)
        except (TypeError, ValueError) as error:
            raise refusal("rows", f"give {_KINDS} ({error})") from None
        self.names = self._frame.columns

    def _dicts(self) -> Iterable[Mapping[Any, Any]]:
        yield from self._frame.iter_rows(named=True, buffer_size=_CHUNK_ROWS)

    def _read(self, lines: Path) -> Any:
        import narwhals

        backend = self._frame.implementation
        if not backend.is_pandas_like():
            return narwhals.read_parquet(str(_as_parquet(lines)), backend=backend).to_native()
        # pandas keeps lists and dicts as they are, and may have no means to read Parquet.
        with lines.open("rb") as file:
            rows = list(map(_decode, file))
        pandas = backend.to_native_namespace()
        frame = pandas.DataFrame(rows)
        # pandas makes floats of integers that have a null among them, which rounds a long id.
        for name in frame.select_dtypes("float"):
            values = [row.get(name) for row in rows]
            if not any(isinstance(value, float) for value in values):
                frame[name] = pandas.array(values)
        return frame

    def _join(self, indexes: Sequence[int], renamed: dict[str, str], new: Any) -> Any:
        import narwhals

        frame = self._frame[list(indexes), :].rename(renamed)
        if new is not None:
            columns = narwhals.from_native(new, eager_only=True).iter_columns()
            frame = frame.with_columns(*columns)
        return frame.to_native()


class _DatasetRows(_TableRows):
    def __init__(self, dataset: Any) -> None:
        self._dataset, self.names = dataset, dataset.column_names

    def _dicts(self) -> Iterable[Mapping[Any, Any]]:
        # As they are stored: images and sound are not decoded, and no transform is applied.
        for chunk in self._dataset.with_format("arrow").iter(_CHUNK_ROWS):
            yield from chunk.to_pylist()

    def _read(self, lines: Path) -> Any:
        parquet = import_module("pyarrow.parquet")  # which datasets depends on
        return sys.modules["datasets"].Dataset(parquet.read_table(_as_parquet(lines)))

    def _join(self, indexes: Sequence[int], renamed: dict[str, str], new: Any) -> Any:
        dataset = self._dataset.select(indexes, keep_in_memory=True).rename_columns(renamed)
        if new is None:
            return dataset
        order = dict.fromkeys([*dataset.column_names, *new.column_names])
        dataset = dataset.remove_columns([n for n in new.column_names if n in dataset.column_names])
        for name in new.column_names:
            dataset = dataset.add_column(name, new.data.column(name))
        return dataset.select_columns(list(order))


def _as_parquet(lines: Path) -> Path:
    from slotwise.data.parquet import write_parquet

    write_parquet(lines, target := lines.with_suffix(".parquet"))
    return target


def _row(position: int, values: Mapping[Any, Any], used: Collection[str]) -> Row:
    cells = {}
    for name, value in values.items():
        try:
            cells[name := str(name)] = _cell(value)
        except (TypeError, ValueError, RecursionError) as error:
            if name.casefold() in used:
                raise refusal("rows", f"row {position}, column {name!r}: {error}") from None
            # Not its repr, which may hold an address, and would keep the job from resuming.
            cells[name] = msgspec.Raw(_encode(f"<{type(value).__name__}>"))
    return Row(position, _encode(cells))


def _whole_row(position: int, values: Mapping[Any, Any]) -> Row:
    cells = {}
    for name, value in values.items():
        try:
            if _has_binary(value):
                raise TypeError("binary data cannot be given to a job")
            cells[str(name)] = _cell(value)
        except (TypeError, ValueError, RecursionError) as error:
            cause = f"row {position}, column {name!r}: {error}. Drop that column first"
            raise refusal("rows", cause) from None
    return Row(position, _encode(cells))


def _has_binary(value: object) -> bool:
    """Such as the image in a data set's `{"bytes": ..., "path": ...}`."""
    if isinstance(value, dict):
        return any(map(_has_binary, value.values()))
    if isinstance(value, list | tuple) and value and not isinstance(value[0], float):
        return any(map(_has_binary, value))
    return isinstance(value, bytes | bytearray)


def _cell(value: object) -> msgspec.Raw:
    if isinstance(value, bytes):
        value = value.decode(errors="backslashreplace")
    elif isinstance(value, set | frozenset):
        value = sorted(value, key=repr)  # or it would differ in the process that resumes the job
    try:
        return msgspec.Raw(_encode(value))
    except UnicodeError:  # half a surrogate pair, which is read as it is in a file
        text = json.dumps({"": value}, default=_plain)
        return decode_columns(json_row(0, "it", text).source)[""]


def _plain(value: Any) -> Any:
    if type(value).__name__ in ("NAType", "NaTType"):  # pandas's missing values
        return None
    if hasattr(value, "isoformat"):
        return value.isoformat()
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    # It has a text of its own, as a path or pandas's Period has.
    if any("__str__" in vars(kind) for kind in type(value).__mro__[:-1]):
        return str(value)
    raise TypeError(f"a value of type {type(value).__name__} cannot be given to a job")


_encode = msgspec.json.Encoder(enc_hook=_plain).encode
