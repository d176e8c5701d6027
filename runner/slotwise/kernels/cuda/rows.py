"""Writes the Triton kernels for all that happens between two products, a token at a time.

A kernel is a list of stores. Each stores a `Value`, which writes the lines that compute it. Tiles
have three axes: tokens, rows (such as heads) and columns. Equal lines are written once, and equal
kernels are compiled once, so a model's layers share a handful.

One compiled kernel serves every size of batch, and tokens never meet, so the batch changes no bit.
"""

import linecache
from dataclasses import dataclass
from functools import cache
from hashlib import sha256
from typing import Any, NamedTuple

import triton.language as tl
from triton import next_power_of_2

from slotwise.kernels.cuda.device import Kernel, jit
from slotwise.kernels.cuda.memory import Buffer, Constant, Field, Memory

ROWS, COLUMNS = 1, 2
# A wider row, as of logits, is shared among programs. Nothing may then be summed along it.
WIDEST = 1 << 16
_PART = 1 << 12


class Term(NamedTuple):
    """A tile of whole numbers under `bound`."""

    code: str
    bound: int
    axes: frozenset[int]
    # What is true of the lanes that are not padding.
    masks: frozenset[str]


@dataclass(frozen=True)
class Index:
    """A place among a token's numbers. It stays a sum of terms, so that Triton sees the strides."""

    offset: int = 0
    terms: tuple[tuple[int, Term], ...] = ()

    def __add__(self, other: "Index") -> "Index":
        return Index(self.offset + other.offset, self.terms + other.terms)

    def __mul__(self, stride: int) -> "Index":
        terms = tuple((stride * factor, term) for factor, term in self.terms if stride)
        return Index(stride * self.offset, terms)

    def __str__(self) -> str:
        parts = [f"{term.code} * {factor}".removesuffix(" * 1") for factor, term in self.terms]
        return f"({' + '.join(parts + [str(self.offset)] * bool(self.offset or not parts))})"

    @property
    def bound(self) -> int:
        return self.offset + sum(factor * (term.bound - 1) for factor, term in self.terms) + 1

    @property
    def axes(self) -> frozenset[int]:
        return frozenset().union(*(term.axes for _, term in self.terms))

    @property
    def masks(self) -> frozenset[str]:
        return frozenset().union(*(term.masks for _, term in self.terms))

    def derive(self, code: str, bound: int) -> "Index":
        """An index that `code` computes from this one."""
        return Index(0, ((1, Term(code, bound, self.axes, self.masks)),))

    def split(self, width: int) -> tuple["Index", "Index"]:
        """Its row and its column, in rows of this width."""
        whole = tuple((n // width, term) for n, term in self.terms if not n % width)
        rest = tuple((n, term) for n, term in self.terms if n % width)
        row, column = Index(self.offset // width, whole), Index(self.offset % width, rest)
        if column.bound <= width:
            return row, column
        carried = column.derive(f"({column} // {width})", (column.bound - 1) // width + 1)
        return row + carried, column.derive(f"({column} % {width})", width)


class RowKernel:
    def __init__(self) -> None:
        self.memory: list[Memory] = []
        # The programs that share a token.
        self.parts = 1
        self._lines: list[str] = []
        # They come last, so that no load waits behind one.
        self._stores: list[str] = []
        self._names: dict[str, str] = {}
        self._most_lanes = 1

    @property
    def warps(self) -> int:
        return min(16, max(2, self._most_lanes // 512))

    def let(self, code: str) -> str:
        """A name for the result of `code`."""
        if code not in self._names:
            self._names[code] = f"v{len(self._names)}"
            self._lines.append(f"{self._names[code]} = {code}")
        return self._names[code]

    def lanes(self, axis: int, count: int) -> Index:
        """The numbers under `count`, along an axis."""
        if count == 1:
            return Index()
        size = next_power_of_2(count)
        code = f"tl.arange(0, {size})"
        if count > WIDEST:
            self.parts, size = -(-count // _PART), -1
            code = f"(tl.program_id(1) * {_PART} + tl.arange(0, {_PART}))"
        name = self.let(code + ("[None, :, None]" if axis == ROWS else "[None, None, :]"))
        masks = frozenset([f"({name} < {count})"] * (size != count))
        return Index(0, ((1, Term(name, count, frozenset([axis]), masks)),))

    def frame(self, rows: int, width: int) -> Index:
        """Every place in a value of this shape."""
        lanes = next_power_of_2(rows) * (_PART if width > WIDEST else next_power_of_2(width))
        self._most_lanes = max(self._most_lanes, lanes)
        return self.lanes(ROWS, rows) * width + self.lanes(COLUMNS, width)

    def reduce(self, function: str, code: str, index: Index, padding: str, *axes: int) -> str:
        """`code` is for `index`. Its padding lanes count as `padding`."""
        if index.masks:
            code = f"tl.where({' & '.join(sorted(index.masks))}, {code}, {padding})"
        for axis in axes:
            code = f"tl.{function}({code}, {axis}, keep_dims=True)"
        return self.let(code)

    def load(self, memory: Memory, index: Index, row: str = "token") -> str:
        return self.let(f"tl.load({self._place(memory, index, row)}, {_mask(index)}, 0)")

    def store(self, buffer: Buffer, index: Index, code: str, where: str = "") -> None:
        row = self.load(Field("cells"), Index()) if buffer.unit == "cell" else "token"
        mask = " & ".join(filter(None, (_mask(index), where)))
        self._stores.append(f"tl.store({self._place(buffer, index, row)}, {code}, {mask})")

    def compiled(self) -> Kernel:
        """Its arguments are the count of tokens, `memory`, and the tokens for each program."""
        pointers = "".join(f"p{number}, " for number in range(len(self.memory)))
        lines = [*self._lines, *self._stores]
        return _compile(
            f"def rows(count, {pointers}TOKENS: tl.constexpr):\n"
            "    first, end = tl.program_id(0) * TOKENS, tl.load(count)\n"
            "    if first < end:\n"
            "        token = first + tl.arange(0, TOKENS)[:, None, None]\n"
            "        live = token < end\n" + "".join(f"        {line}\n" for line in lines)
        )

    def _place(self, memory: Memory, index: Index, row: str) -> str:
        if memory not in self.memory:
            self.memory.append(memory)
        pointer = f"p{self.memory.index(memory)}"
        if isinstance(memory, Constant):
            return f"{pointer} + token * 0 + {index}"
        stride = 1 if isinstance(memory, Field) else memory.row_bytes // memory.dtype().itemsize
        return f"{pointer} + {row}.to(tl.int64) * {stride} + {index}"


def _mask(index: Index) -> str:
    return " & ".join(["live", *sorted(index.masks)])


@cache
def _compile(source: str) -> Kernel:
    # Triton reads a kernel's text back as a traceback would.
    name = f"<rows {sha256(source.encode()).hexdigest()[:16]}>"
    linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name
    scope: dict[str, Any] = {"tl": tl, "__name__": __name__}
    exec(compile(source, name, "exec"), scope)
    return jit(scope["rows"])
