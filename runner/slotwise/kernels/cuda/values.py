"""Values: what a node of the graph is for one token, as a recipe for the lines of a `RowKernel`.

A value is a table of rows and columns, and is computed only where it is asked for. So a view
costs nothing, and a chain of norms, sums and rotations reads memory once and writes it once.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from slotwise.kernels.cuda.memory import Buffer, Field, Memory, Unit
from slotwise.kernels.cuda.rows import COLUMNS, ROWS, WIDEST, Index, RowKernel
from slotwise.kernels.graph import Unsupported

# Cells of `q8_0` have a scale for this many numbers.
QUANT_GROUP = 32
_LEAST = "-3e38"


@dataclass(frozen=True, eq=False)
class Value:
    rows: int
    width: int
    # The code for its numbers at an index, which counts through the rows.
    at: Callable[[RowKernel, Index], str]
    # The buffer that it is as it stands, if there is one, and what that is multiplied by.
    buffer: Buffer | None = None
    scale: float = 1.0


def load(memory: Memory, rows: int, width: int, scale: float = 1.0) -> Value:
    def at(kernel: RowKernel, index: Index) -> str:
        code = kernel.load(memory, index)
        if isinstance(memory, Buffer) and memory.dtype is np.float16:
            return kernel.let(f"{code}.to(tl.float32) * {scale}")
        return code

    return Value(rows, width, at, memory if isinstance(memory, Buffer) else None, scale)


def load_outputs(buffer: Buffer) -> Value:
    """For each output, its token's row of the buffer."""

    def at(kernel: RowKernel, index: Index) -> str:
        return kernel.load(buffer, index, kernel.load(Field("outputs"), Index()))

    return Value(1, buffer.shape[0], at)


def view(source: Value, rows: int, width: int, offset: int, strides: tuple[int, int]) -> Value:
    if (offset, rows * width) == (0, source.rows * source.width) and strides == (width, 1):
        return Value(rows, width, source.at, source.buffer, source.scale)

    def at(kernel: RowKernel, index: Index) -> str:
        row, column = _split(index, rows, width)
        return source.at(kernel, row * strides[0] + column * strides[1] + Index(offset))

    return Value(rows, width, at)


def apply(formula: str, *sources: Value) -> Value:
    """`formula` has a {0}, {1} and so on for the sources. One row or column stands for all."""
    rows, width = max(each.rows for each in sources), max(each.width for each in sources)
    if any(each.rows not in (1, rows) or each.width not in (1, width) for each in sources):
        raise Unsupported("it repeats a tensor in a way that they do not know")

    def place(source: Value, index: Index) -> Index:
        if (source.rows, source.width) == (rows, width):
            return index
        row, column = _split(index, rows, width)
        return row * (source.width * (source.rows > 1)) + column * (source.width > 1)

    def at(kernel: RowKernel, index: Index) -> str:
        return kernel.let(formula.format(*(s.at(kernel, place(s, index)) for s in sources)))

    return Value(rows, width, at)


def reduce(function: str, source: Value) -> Value:
    """The `sum` or the `max` of each row."""

    def at(kernel: RowKernel, row: Index) -> str:
        whole = _whole_row(kernel, source, row)
        padding = "0.0" if function == "sum" else _LEAST
        return kernel.reduce(function, source.at(kernel, whole), whole, padding, COLUMNS)

    return Value(source.rows, 1, at)


def permute(source: Value, formula: str) -> Value:
    """Each column takes the number of the column that `formula` gives for it."""

    def at(kernel: RowKernel, index: Index) -> str:
        row, column = _split(index, source.rows, source.width)
        other = column.derive(kernel.let(formula.format(column)), source.width)
        return source.at(kernel, row * source.width + other)

    return Value(source.rows, source.width, at)


def take_rows(source: Value, ids: Value) -> Value:
    def at(kernel: RowKernel, index: Index) -> str:
        row, column = _split(index, ids.width, source.width)
        return source.at(
            kernel, row.derive(ids.at(kernel, row), source.rows) * source.width + column
        )

    return Value(ids.width, source.width, at)


def best_columns(source: Value, count: int) -> Value:
    """The columns of a one-row value's largest numbers, the largest first."""

    def at(kernel: RowKernel, rank: Index) -> str:
        columns = _whole_row(kernel, source, Index())
        left, found = source.at(kernel, columns), "0"
        for place in range(count):
            top = kernel.reduce("max", left, columns, _LEAST, COLUMNS)
            # A NaN equals nothing, and must still name a column that exists.
            last = str(source.width - 1)
            tied = f"tl.where({left} == {top}, {columns}, {last})"
            best = kernel.reduce("min", tied, columns, last, COLUMNS)
            left = kernel.let(f"tl.where({columns} == {best}, {_LEAST}, {left})")
            found = kernel.let(f"tl.where(token * 0 + {rank} == {place}, {best}, {found})")
        return found

    return Value(1, count, at)


def mixed(source: Value) -> Value:
    """A Hadamard transform, which spreads outliers before rounding. Applied twice, it is undone."""
    size = source.width & -source.width

    def at(kernel: RowKernel, index: Index) -> str:
        code, column = source.at(kernel, index), _split(index, source.rows, source.width)[1]
        for bit in range(size.bit_length() - 1):
            other = _neighbour(kernel, code, column, bit)
            code = kernel.let(f"{other} + tl.where({column} & {1 << bit} == 0, {code}, -{code})")
        return kernel.let(f"{code} * {size**-0.5}")

    return Value(source.rows, source.width, at)


def kept(source: Value, unit: Unit, dtype: type[np.generic] = np.float32) -> Value:
    """For a value with several users: the first kernel computes it, and stores it for any other."""
    buffer = Buffer(unit, dtype, (source.rows, source.width))
    homes: list[RowKernel] = []

    def at(kernel: RowKernel, index: Index) -> str:
        if not homes:
            homes.append(kernel)
        if kernel is homes[0]:
            return source.at(kernel, index)
        if buffer not in homes[0].memory:
            store(homes[0], buffer, source)
        return kernel.load(buffer, index)

    return Value(source.rows, source.width, at)


def store(kernel: RowKernel, buffer: Buffer, value: Value) -> None:
    frame = kernel.frame(value.rows, value.width)
    kernel.store(buffer, frame, value.at(kernel, frame))


def store_scaled(kernel: RowKernel, halves: Buffer, scales: Buffer, value: Value) -> None:
    """As F16, divided by a power of two that keeps it in range: one in all, or one for each row."""
    frame, by_row = kernel.frame(value.rows, value.width), scales.shape != ()
    code, axes = value.at(kernel, frame), (COLUMNS,) if by_row else (COLUMNS, ROWS)
    top = kernel.reduce("max", f"tl.abs({code})", frame, "0.0", *axes)
    # The largest number comes to lie between 2**10 and 2**11.
    exponent = kernel.let(f"tl.maximum({top}.to(tl.int32, bitcast=True) >> 23 & 255, 11) - 10")
    power = "({} << 23).to(tl.float32, bitcast=True)".format
    kernel.store(halves, frame, f"{code} * {power(f'254 - {exponent}')}")
    kernel.store(scales, kernel.lanes(ROWS, value.rows) if by_row else Index(), power(exponent))


def store_quantized(kernel: RowKernel, quants: Buffer, scales: Buffer, value: Value) -> None:
    """As bytes, with an F16 scale for each group of columns."""
    group, frame = math.gcd(QUANT_GROUP, value.width), kernel.frame(value.rows, value.width)
    code, column = value.at(kernel, frame), kernel.lanes(COLUMNS, value.width)
    top = kernel.let(f"tl.abs({code})")
    for bit in range(group.bit_length() - 1):
        top = kernel.let(f"tl.maximum({top}, {_neighbour(kernel, top, column, bit)})")
    # A maximum passes over a NaN, which the scale must keep.
    scale = kernel.let(f"(tl.maximum({top} / 127, 6e-8) + {code} * 0).to(tl.float16)")
    rounded = f"tl.floor({code} / {scale}.to(tl.float32) + 0.5)"
    kernel.store(quants, frame, f"tl.minimum(tl.maximum({rounded}, -127.0), 127.0).to(tl.int8)")
    place = frame.derive(f"({frame} // {group})", frame.bound)
    kernel.store(scales, place, scale, where=f"({column} % {group} == 0)")


def padded(source: Value, width: int) -> Value:
    """A one-row value, with zeros after it."""

    def at(kernel: RowKernel, index: Index) -> str:
        inside = index.derive(kernel.let(f"tl.minimum({index}, {source.width - 1})"), source.width)
        return kernel.let(f"tl.where({index} < {source.width}, {source.at(kernel, inside)}, 0.0)")

    return Value(1, width, at)


def _split(index: Index, rows: int, width: int) -> tuple[Index, Index]:
    return index.split(width) if rows > 1 else (Index(), index)


def _whole_row(kernel: RowKernel, source: Value, row: Index) -> Index:
    if COLUMNS in row.axes or source.width > WIDEST:
        raise Unsupported("it sums over rows in a way that they do not know")
    return row * source.width + kernel.frame(1, source.width)


def _neighbour(kernel: RowKernel, code: str, column: Index, bit: int) -> str:
    """For each column, the number in the column that differs from it in one bit."""
    places = f"tl.broadcast_to({column} ^ {1 << bit}, {code}.shape)"
    return kernel.let(f"tl.gather({code}, {places}, {COLUMNS})")
