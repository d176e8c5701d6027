"""A Python caller's rows on their way into a job or a query, and back in the form they came in.

The caller's own values do not make the trip back: each row is taken from the input by its place.
"""

import os
import sys
from abc import ABC, abstractmethod
from array import array
from collections.abc import Collection, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from slotwise.data.rows import Line, Row, decode_columns, decode_value, json_line
from slotwise.data.shards import check_unchanged, local_files, stamp_of
from slotwise.data.source import Source, as_source
from slotwise.data.values import row_of, typed_array
from slotwise.jobs.chaining import JobColumns, split_columns
from slotwise_protocol.errors import refusal

if TYPE_CHECKING:
    from slotwise.data.result import QueryResult
    from slotwise.data.typed import TypedColumns

_KINDS = "a path, a list of dicts, a pandas or polars frame, or a datasets.Dataset"
_NAME = "the input"
_CHUNK_ROWS = 512


class CallerRows(ABC):
    @property
    @abstractmethod
    def source(self) -> Source: ...

    @abstractmethod
    def joined(self, lines: Iterable[Line], written: JobColumns) -> Any:
        """The rows that have a line, each with the columns that the job wrote in it."""

    @abstractmethod
    def selected(self, result: "QueryResult") -> Any: ...


def caller_rows(rows: object) -> CallerRows:
    if isinstance(rows, str | os.PathLike):
        return _FileRows(Path(rows).expanduser())
    if isinstance(rows, getattr(sys.modules.get("datasets"), "Dataset", ())):
        return _DatasetRows(rows)
    if hasattr(type(rows), "columns"):
        import narwhals

        try:
            frame = narwhals.from_native(rows, eager_only=True)  # type: ignore[call-overload]
        except (TypeError, ValueError) as error:
            raise refusal("rows", f"give {_KINDS} ({error})") from None
        if frame.implementation.is_pandas_like():
            return _PandasRows(frame)
        return _PolarsRows(frame) if frame.implementation.is_polars() else _ArrowRows(frame)
    if isinstance(rows, Mapping | bytes) or not isinstance(rows, Iterable):
        raise refusal("rows", f"give {_KINDS}, not {type(rows).__name__}")
    return _ListRows(list(rows))


class _FileRows(CallerRows):
    def __init__(self, path: Path) -> None:
        self._path = path
        self._stamps = {file: stamp_of(file) for file in local_files(path)}

    @property
    def source(self) -> Source:
        return as_source(self._path)

    def joined(self, lines: Iterable[Line], written: JobColumns) -> Any:
        places, rows = array("q"), []
        for position, line in lines:
            places.append(position - 1)
            rows.append(decode_value(line))
        with TemporaryDirectory() as folder:
            if not rows or not (typed := self.source.typed(Path(folder), places[-1] + 1)):
                return rows
            from slotwise.data.arrow_types import python_rows

            for file, stamp in self._stamps.items():
                check_unchanged(file, stamp)
            tables = typed.taken(typed.schema.names, places, Path(folder))
            own_rows = (row for table in tables for row in python_rows(table))
            for row, own in zip(rows, own_rows, strict=bool(typed.schema)):
                renamed, new = split_columns(written, tuple(typed.names), tuple(row))
                kept = ((renamed.get(name, name), value) for name, value in own.items())
                row.update((name, value) for name, value in kept if name not in new)
        return rows

    def selected(self, result: "QueryResult") -> Any:
        return result.values()


class _MemoryRows(CallerRows):
    _nan_is_missing = False

    @abstractmethod
    def _dicts(self) -> Iterable[Mapping[Any, Any]]: ...

    @abstractmethod
    def _typed(self, folder: Path) -> "TypedColumns | None": ...

    @property
    def source(self) -> Source:
        def read(wanted: Collection[str]) -> Generator[Row, None, None]:
            for position, values in enumerate(self._dicts(), 1):
                yield row_of(position, values, self._nan_is_missing)

        return Source(_NAME, read, typed=lambda folder, rows: self._typed(folder))


@dataclass
class _ListRows(_MemoryRows):
    rows: list[Any]
    _nan_is_missing = True  # they may be a pandas frame's

    def __post_init__(self) -> None:
        for index, row in enumerate(self.rows):
            if not isinstance(row, Mapping):
                raise refusal(f"rows[{index}]", f"give a dict, not {type(row).__name__}")

    def _dicts(self) -> Iterable[Mapping[Any, Any]]:
        return self.rows

    def _typed(self, folder: Path) -> "TypedColumns | None":
        keys = dict.fromkeys(key for row in self.rows for key in row)
        arrays = {str(key): typed_array([row.get(key) for row in self.rows]) for key in keys}
        return _saved(arrays, folder)

    def joined(self, lines: Iterable[Line], written: JobColumns) -> Any:
        rows = []
        for position, line in lines:
            own, found = self.rows[position - 1], decode_columns(line)
            renamed, new = split_columns(written, tuple(map(str, own)), tuple(found))
            row = {renamed.get(name, name): value for name, value in own.items()}
            rows.append(row | {name: decode_value(found[name]) for name in new})
        return rows

    def selected(self, result: "QueryResult") -> Any:
        return result.values([{str(key): row[key] for key in row} for row in self.rows])


class _TableRows(_MemoryRows):
    """New columns pass through Parquet, which finds a type that holds all of a column's values."""

    names: Sequence[Any]
    _holds_json = True  # or else unlike objects get each other's keys

    @abstractmethod
    def _of_arrow(self, table: Any) -> Any: ...

    @abstractmethod
    def _join(self, places: Sequence[int], own: dict[Any, Any], new: Any, names: list[Any]) -> Any:
        """`own` gives the input's name for each of its columns. `new` has any others."""

    def joined(self, lines: Iterable[Line], written: JobColumns) -> Any:
        texts, places = tuple(map(str, self.names)), array("q")
        all_renamed, all_new = dict[str, str](), dict[str, None]()

        def new_columns() -> Iterator[bytes]:
            for position, line in lines:
                found = decode_columns(line)
                renamed, new = split_columns(written, texts, tuple(found))
                places.append(position - 1)
                all_renamed.update(renamed)
                all_new.update(dict.fromkeys(new))
                if new:
                    yield json_line({name: found[name] for name in new})

        with TemporaryDirectory() as folder:
            with (path := Path(folder, "rows.jsonl")).open("wb") as file:
                file.writelines(new_columns())
            new = self._of_lines(path) if all_new else None
        own = {all_renamed.get(name, name): name for name in self.names}
        kept = {name: old for name, old in own.items() if name not in all_new}
        return self._join(places, kept, new, list(own | all_new))

    def selected(self, result: "QueryResult") -> Any:
        new = result.computed_table(self._holds_json)
        labels = {str(name): name for name in self.names}
        own = {name: labels[old] for name, old in result.passed.items()}
        return self._join(
            result.places, own, None if new is None else self._of_arrow(new), result.names
        )

    def _of_lines(self, lines: Path) -> Any:
        from slotwise.data.parquet import write_parquet
        from slotwise.data.typed import open_parquet

        write_parquet(lines, path := lines.with_suffix(".parquet"), exact=self._holds_json)
        with open_parquet(path) as file:
            return self._of_arrow(file.read())


class _FrameRows(_TableRows):
    def __init__(self, frame: Any) -> None:
        self._frame, self.names = frame, frame.columns

    def _dicts(self) -> Iterable[Mapping[Any, Any]]:
        yield from self._frame.iter_rows(named=True, buffer_size=_CHUNK_ROWS)


class _PandasRows(_FrameRows):
    _nan_is_missing = True

    def _typed(self, folder: Path) -> "TypedColumns | None":
        import pyarrow as pa

        frame, arrays, dtyped = self._frame.to_native(), dict[str, Any](), {}
        for name, column in frame.items():
            arrays[name := str(name)] = None
            if column.dtype == object:  # Arrow would give its dicts each other's keys
                arrays[name] = typed_array(column.tolist())
            else:
                with suppress(pa.ArrowException, TypeError):
                    arrays[name] = found = pa.array(column)
                    if not pa.types.is_nested(found.type):  # pandas cannot read that dtype's name
                        dtyped[name] = column.iloc[:0]
        empty = type(frame)(dtyped)
        return _saved(arrays, folder, pa.Schema.from_pandas(empty, preserve_index=False).metadata)

    def selected(self, result: "QueryResult") -> Any:
        frame, pandas = super().selected(result), self._frame.implementation.to_native_namespace()
        if isinstance(self._frame.to_native().index, pandas.RangeIndex):  # it only counts
            frame = frame.reset_index(drop=True)
        return frame.rename(columns={str(name): name for name in self.names})

    def _of_arrow(self, table: Any) -> Any:
        import pyarrow as pa

        from slotwise.data.arrow_types import has_json, python_values

        pandas = self._frame.implementation.to_native_namespace()
        nested = [f.name for f in table.schema if pa.types.is_nested(f.type) or has_json(f.type)]
        frame = table.drop_columns(nested).to_pandas(integer_object_nulls=True)
        frame = frame.reindex(range(len(table)))
        for field, column in zip(table.schema, table.columns, strict=True):
            if field.name in nested:  # as lists, and not numpy's arrays
                frame[field.name] = pandas.Series(python_values(column), dtype=object)
            elif pa.types.is_integer(field.type) and frame[field.name].dtype == object:
                frame[field.name] = frame[field.name].convert_dtypes()
        return frame[table.column_names]

    def _of_lines(self, lines: Path) -> Any:
        """pandas keeps lists and dicts as they are."""
        with lines.open("rb") as file:
            rows = list(map(decode_value, file))
        pandas = self._frame.implementation.to_native_namespace()
        frame = pandas.DataFrame(rows)
        # pandas makes floats of integers that have a null among them, which rounds a long id.
        for name in frame.select_dtypes("float"):
            values = [row.get(name) for row in rows]
            if not any(isinstance(value, float) for value in values):
                frame[name] = pandas.array(values)
        return frame

    def _join(self, places: Sequence[int], own: dict[Any, Any], new: Any, names: list[Any]) -> Any:
        if not own:
            return new
        frame = self._frame.to_native().take(list(places))[list(own.values())]
        frame = frame.set_axis(list(own), axis=1)
        for name, column in () if new is None else new.items():
            frame[name] = column.set_axis(frame.index)
        return frame[names]


class _PolarsRows(_FrameRows):
    _holds_json = False

    def _dicts(self) -> Iterable[Mapping[Any, Any]]:
        polars, frame = sys.modules["polars"], self._frame.to_native()
        # Python's datetime ends at microseconds.
        times = frame.select(polars.col(polars.Datetime("ns", "*"), polars.Datetime("ns")))
        finer = (each for each in times if (each.dt.nanosecond() % 1000 != 0).any())
        return frame.with_columns(*(each.dt.to_string() for each in finer)).iter_rows(named=True)  # type: ignore[no-any-return]

    def _typed(self, folder: Path) -> "TypedColumns | None":
        import pyarrow as pa

        arrays = dict.fromkeys(self.names)
        for column in self._frame.to_native():
            with suppress(pa.ArrowException):
                if not column.dtype.is_object():
                    arrays[column.name] = column.to_arrow()
        return _saved(arrays, folder)

    def _of_arrow(self, table: Any) -> Any:
        from slotwise.data.arrow_types import with_json_as_text

        return sys.modules["polars"].from_arrow(with_json_as_text(table))

    def _join(self, places: Sequence[int], own: dict[Any, Any], new: Any, names: list[Any]) -> Any:
        frame, polars = self._frame.to_native(), sys.modules["polars"]
        indexes = polars.Series(list(places), dtype=polars.Int64)
        columns = (frame[own[n]].gather(indexes).alias(n) if n in own else new[n] for n in names)
        return polars.DataFrame(list(columns))


class _ArrowRows(_FrameRows):
    def _dicts(self) -> Iterable[Mapping[Any, Any]]:
        from slotwise.data.arrow_types import python_rows

        for batch in self._frame.to_native().to_batches(_CHUNK_ROWS):
            yield from python_rows(batch)

    def _typed(self, folder: Path) -> "TypedColumns | None":
        from slotwise.data.typed import saved

        table = self._frame.to_native()
        return saved([table], table.schema, self.names, folder)

    def _of_arrow(self, table: Any) -> Any:
        return table

    def _join(self, places: Sequence[int], own: dict[Any, Any], new: Any, names: list[Any]) -> Any:
        from slotwise.data.typed import joined_table

        return joined_table(self._frame.to_native(), places, own, new, names)


class _DatasetRows(_TableRows):
    def __init__(self, dataset: Any) -> None:
        # As they are stored: images and sound are not decoded, and no transform is applied.
        self._dataset, self._stored = dataset, dataset.with_format("arrow")
        self.names = dataset.column_names

    def _dicts(self) -> Iterable[Mapping[Any, Any]]:
        from slotwise.data.arrow_types import python_rows

        for chunk in self._stored.iter(_CHUNK_ROWS):
            yield from python_rows(chunk)

    def _typed(self, folder: Path) -> "TypedColumns | None":
        from slotwise.data.typed import saved

        schema = self._dataset.features.arrow_schema
        return saved(self._stored.iter(_CHUNK_ROWS), schema, self.names, folder)

    def _of_arrow(self, table: Any) -> Any:
        return table

    def _join(self, places: Sequence[int], own: dict[Any, Any], new: Any, names: list[Any]) -> Any:
        from slotwise.data.typed import joined_table

        datasets, given = sys.modules["datasets"], self._dataset.features
        rows = (
            self._stored.select_columns(list(dict.fromkeys(own.values())))[list(places)]
            if own
            else None
        )
        table = joined_table(rows, range(len(places)), own, new, names)
        made = {} if new is None else datasets.Features.from_arrow_schema(new.schema)
        info = self._dataset.info.copy()
        info.features = datasets.Features(
            {n: given[own[n]] if n in own else made[n] for n in names}
        )
        return datasets.Dataset(table.replace_schema_metadata(), info, self._dataset.split)


def _saved(arrays: dict[str, Any], folder: Path, metadata: Any = None) -> "TypedColumns | None":
    """A column whose array is None has only its JSON."""
    if not (typed := {name: each for name, each in arrays.items() if each is not None}):
        return None
    import pyarrow as pa

    from slotwise.data.typed import saved

    table = pa.table(typed, metadata=metadata)
    return saved([table], table.schema, list(arrays), folder)
