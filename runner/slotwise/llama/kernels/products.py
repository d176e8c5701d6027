"""Matrix products of quantized weights, for dense layers and for mixtures of experts.

    quantize each token's inputs to bytes, in blocks of 32         threads share the blocks
    sort the tokens by expert; a dense layer is one expert
    for each expert, and each panel of its rows:                   threads claim runs of panels
        if many tokens will use the panel, unpack it to bytes
        for each tile of tokens:
            for each group of 32 or 16 columns:
                dots = the group's quants · each token's bytes     a lane for each row
                sums += dots * the rows' scales * the token's scale
            store the sums

A panel is two registers of rows, and a tile has as many tokens as the other registers can sum.
"""

from collections.abc import Iterator, Sequence
from ctypes import Structure, c_float, c_int8, c_int32, c_int64, c_void_p, sizeof
from dataclasses import replace
from functools import partial
from operator import add
from typing import Any, NamedTuple

from slotwise.llama.kernels import ggml
from slotwise.llama.kernels.formats import Format, Read
from slotwise.llama.kernels.isa import InstructionSet
from slotwise.llama.kernels.team import LINE_BYTES, Team, kernel, whole_lines
from slotwise.llama.kernels.vectors import (
    FLOAT,
    INT32,
    Pointer,
    Value,
    Variable,
    ceil_div,
    fma,
    fold,
    function,
    intrinsic,
    loop,
    maximum,
    minimum,
    select,
    splat,
    tiles,
    when,
)

INPUT_BLOCK = 32
# With more tokens than these, unpacking a panel once costs less than doing so in every tile.
_PACKED_TOKENS = 8
# A piece of work is at least this many weights times tokens, and a thread gets at most so many.
_LEAST_PIECE, _MOST_PIECES = 1 << 20, 8
# An unpacked weight is a byte, and its share of a scale and a minimum is less than another.
_UNPACKED_BYTES = 2


class PackedWeights(Structure):
    """Where a tensor's panels are, and its format's kernel."""

    _fields_ = (("panels", c_void_p), ("kernel", c_void_p))


class Product(Structure):
    """The `op_params` of a node that this kernel computes."""

    # `quantizes` is false if the last product had the same inputs.
    _fields_ = (("custom", ggml.CustomParams), ("quantizes", c_int32))


class _InputBlock(Structure):
    # For each group, what the format's zero or minimum takes off a dot product.
    _fields_ = (("quants", c_int8 * INPUT_BLOCK), ("scale", c_float), ("offsets", c_int32 * 2))


class _Route(Structure):
    """One token's way through one expert: the rows of its input and of its output."""

    _fields_ = (("input", c_int32), ("output", c_int32))


class _Token(NamedTuple):
    inputs: Pointer
    outputs: Pointer


def inputs_bytes(node: Pointer) -> Value:
    inputs = node.src[1]
    size: Value = ggml.row_count(inputs) * (inputs.ne[0] // INPUT_BLOCK) * sizeof(_InputBlock)
    return size


def scratch_bytes(node: Pointer, threads: Value, isa: InstructionSet) -> Value:
    """An unpacked panel for each thread, then where each expert's routes end, then the routes."""
    weights = node.src[0]
    size: Value = threads * _unpacked_bytes(weights, isa) + (weights.ne[2] + 1) * sizeof(c_int64)
    return size + ggml.row_count(node) * sizeof(_Route)


def _unpacked_bytes(weights: Pointer, isa: InstructionSet) -> Value:
    return whole_lines(weights.ne[0] * isa.panel_rows * _UNPACKED_BYTES)


def record(module: Any, isa: InstructionSet, format: Format) -> None:
    with function(module, "pack", c_void_p, c_void_p, c_int64, c_int64) as arguments:
        _pack(isa, format, *arguments)
    with kernel(module, "multiply") as (node, team):
        _Multiplication(isa, format, node, team).run()


def _pack(
    isa: InstructionSet,
    format: Format,
    source: Pointer,
    panels: Pointer,
    rows: Value,
    blocks: Value,
) -> None:
    """Interleaves rows into panels. The last panel is filled up with copies of the last row."""
    for first in loop(0, rows, isa.panel_rows):
        for block in loop(0, blocks):
            target = panels + (first * blocks + block * isa.panel_rows) * format.block_bytes
            for lane in loop(0, isa.panel_rows):
                row = minimum(first + lane, rows - 1)
                original = source.of(format.block)[row * blocks + block]
                for name, _, count in format.fields:
                    # VNNI wants unsigned weights.
                    flips = name == "qs" and format.bits == 8 and isa.vnni
                    for index in range(count):
                        number = getattr(original, name)[index]
                        numbers = _numbers(isa, format, target, name, index)
                        numbers[lane] = number ^ 0x80808080 if flips else number


def _numbers(isa: InstructionSet, format: Format, block: Pointer, name: str, index: int) -> Pointer:
    """In a panel's block, one number of a field for each of the rows."""
    kind = next(kind for field, kind, _ in format.fields if field == name)
    start = block + getattr(format.block, name).offset * isa.panel_rows
    return start.of(kind) + index * isa.panel_rows


def _groups(format: Format, block: Value) -> Iterator[tuple[int, range, Value, int]]:
    """A block's groups: each with its words, its block of inputs, and its place in that block."""
    for group, first in enumerate(range(0, format.block_weights, format.group_weights)):
        words = range(first // 4, (first + format.group_weights) // 4)
        index = block * (format.block_weights // INPUT_BLOCK) + first // INPUT_BLOCK
        yield group, words, index, first % INPUT_BLOCK // format.group_weights


def _unpacked(format: Format) -> Format:
    """The same weights with a byte for each quant, and with float scales."""
    groups = INPUT_BLOCK // format.group_weights
    return replace(
        format,
        fields=(
            ("words", c_int32, INPUT_BLOCK // 4),
            ("scales", c_float, groups),
            ("minimums", c_float, groups if format.minimum else 0),
        ),
        block_weights=INPUT_BLOCK,
        word=lambda read, word: read("words", word),
        scale=lambda read, group: read("scales", group),
        minimum=(lambda read, group: read("minimums", group)) if format.minimum else None,
    )


class _Multiplication:
    def __init__(self, isa: InstructionSet, format: Format, node: Pointer, team: Team) -> None:
        self._isa, self._format, self._node, self._team = isa, format, node, team
        self._weights, self._inputs, self._choices = (node.src[index] for index in range(3))
        self._columns, self._rows, self._experts = (self._weights.ne[axis] for axis in range(3))
        self._quantized = team.workspace.inputs.data.of(_InputBlock)
        scratch, own_bytes = team.workspace.scratch.data, _unpacked_bytes(self._weights, isa)
        self._unpacked_panel = scratch + team.thread * own_bytes
        self._route_ends = (scratch + team.threads * own_bytes).of(c_int64)
        self._routes = (self._route_ends + self._experts + 1).of(_Route)
        self._routed = self._choices.given
        self._zero = format.zero if format.bits < 8 or isa.vnni else 0

    def run(self) -> None:
        team, quantizes = self._team, self._node.op_params.of(Product).quantizes != 0
        with when(quantizes):
            self._quantize()
        with when(self._routed & (team.thread == 0)):
            self._route()
        with when(quantizes | self._routed):
            team.wait_for_all()

        # A piece is a run of one expert's panels. Where panels are few, tokens are cut up as well.
        tokens, panels = ggml.row_count(self._node), ceil_div(self._rows, self._isa.panel_rows)
        work = self._rows * self._columns * tokens // team.threads
        wanted = team.threads * minimum(ceil_div(work, _LEAST_PIECE), _MOST_PIECES)
        runs = minimum(panels, ceil_div(wanted, minimum(self._experts, tokens)))
        cuts = minimum(ceil_div(team.threads, runs * self._experts), ceil_div(tokens, 4))
        for piece in team.claim(self._experts * runs * cuts):
            expert, run, cut = piece // (runs * cuts), piece // cuts % runs, piece % cuts
            first, count = Variable(0), Variable(tokens)
            with when(self._routed):
                first.set(self._route_ends[expert])
                count.set(self._route_ends[expert + 1] - first)
            start, stop = first + count * cut // cuts, first + count * (cut + 1) // cuts
            with when(start < stop):
                for panel in loop(panels * run // runs, panels * (run + 1) // runs):
                    self._multiply_panel(expert * panels + panel, panel, start, stop)

    def _quantize(self) -> None:
        format, blocks = self._format, self._columns // INPUT_BLOCK
        start, stop = self._team.share(ggml.row_count(self._inputs) * blocks)
        for row in loop(start // blocks, ceil_div(stop, blocks)):
            floats, first = ggml.nth_row(self._inputs, row).of(c_float), row * blocks
            for index in loop(maximum(start, first), minimum(stop, first + blocks)):
                values = floats.vector((index - first) * INPUT_BLOCK, INPUT_BLOCK)
                # Compared as integers, a NaN is the largest, so it reaches the outputs.
                largest = fold(maximum, abs(values).view(INT32)).view(FLOAT)[0]
                scaled = values * (127.0 / maximum(largest, 1e-30))
                quants = intrinsic("rint", select(abs(scaled) < 128.0, scaled, 0.0)).to(INT32)
                block = self._quantized[index]
                block.quants[0], block.scale = quants, largest / 127.0
                for group, at in enumerate(range(0, INPUT_BLOCK, format.group_weights)):
                    total = fold(add, quants.pick(range(at, at + format.group_weights)))[0]
                    if format.minimum:
                        block.offsets.of(c_float)[group] = total.to(FLOAT) * largest / -127.0
                    elif self._zero:
                        block.offsets[group] = total * -self._zero

    def _route(self) -> None:
        """A counting sort. Each expert's count sits one place on, and ends up as its end."""
        ends, chosen = self._route_ends, self._choices.ne[0]
        # The first layer of the experts has one input for each token, and the last one for each.
        inputs_a_token = self._inputs.ne[1]

        def choices() -> Iterator[tuple[Value, Value, Value]]:
            for token in loop(0, self._choices.ne[1]):
                for choice in loop(0, chosen):
                    yield token, choice, ggml.row(self._choices, token).of(c_int32)[choice]

        for expert in loop(0, self._experts + 1):
            ends[expert] = 0
        for _, _, expert in choices():
            with when((expert >= 0) & (expert + 1 < self._experts)):
                ends[expert + 2] += 1
        for expert in loop(1, self._experts):
            ends[expert + 1] += ends[expert]
        for token, choice, expert in choices():
            with when(expert >= 0):
                route = self._routes[ends[expert + 1]]
                route.input = token * inputs_a_token + choice % inputs_a_token
                route.output = token * chosen + choice
                ends[expert + 1] += 1
            with when(expert < 0):
                for row in loop(0, self._rows):
                    ggml.row(self._node, choice, token).of(c_float)[row] = 0.0

    def _multiply_panel(self, index: Value, panel: Value, start: Value, stop: Value) -> None:
        isa, format = self._isa, self._format
        size = self._columns // format.block_weights * format.block_bytes * isa.panel_rows
        packed = self._weights.extra.of(PackedWeights).panels + index * size
        widest = 6 if isa.registers == 32 else 4

        def multiply(format: Format, weights: Pointer, sizes: Sequence[int]) -> None:
            # The tiles take turns to fetch the next panel from memory.
            share = size // ceil_div(stop - start, sizes[0])
            upcoming = Variable(size)
            for first, count in tiles(start, stop, sizes):
                tokens = [self._token(first + offset, panel) for offset in range(count)]
                sums = self._tile(format, weights, tokens, packed + upcoming, share)
                self._store(sums, tokens, self._rows - panel * isa.panel_rows)
                upcoming.add(share)

        wide_sizes = sorted({widest, 4, 2, 1}, reverse=True)
        if format.bits == 8:
            multiply(format, packed, wide_sizes)
            return
        with when(stop - start <= _PACKED_TOKENS):
            multiply(format, packed, (4, 2, 1))
        with when(stop - start > _PACKED_TOKENS):
            self._unpack(packed)
            multiply(_unpacked(format), self._unpacked_panel, wide_sizes)

    def _token(self, route: Value, panel: Value) -> _Token:
        input_row, output_row = Variable(route), Variable(route)
        with when(self._routed):
            input_row.set(self._routes[route].input)
            output_row.set(self._routes[route].output)
        outputs = self._node.data.of(c_float) + output_row * self._rows
        return _Token(
            self._quantized + input_row * (self._columns // INPUT_BLOCK),
            outputs + panel * self._isa.panel_rows,
        )

    def _reader(self, format: Format, panel: Pointer, block: Value) -> Read:
        rows = self._isa.panel_rows
        start = panel + block * format.block_bytes * rows
        return lambda name, index: _numbers(self._isa, format, start, name, index).vector(0, rows)

    def _unpack(self, packed: Pointer) -> None:
        isa, format, unpacked = self._isa, self._format, _unpacked(self._format)
        for block in loop(0, self._columns // format.block_weights):
            read = self._reader(format, packed, block)
            for group, words, index, place in _groups(format, block):
                target = self._unpacked_panel + index * unpacked.block_bytes * isa.panel_rows
                for word in words:
                    _numbers(isa, unpacked, target, "words", word % 8)[0] = format.word(read, word)
                _numbers(isa, unpacked, target, "scales", place)[0] = format.scale(read, group)
                if format.minimum:
                    minimums = _numbers(isa, unpacked, target, "minimums", place)
                    minimums[0] = format.minimum(read, group)

    def _tile(
        self, format: Format, panel: Pointer, tokens: list[_Token], upcoming: Pointer, share: Value
    ) -> list[Variable]:
        rows, blocks = self._isa.panel_rows, self._columns // format.block_weights
        sums = [Variable(splat(0.0, rows)) for _ in tokens]
        step = share // blocks
        for block in loop(0, blocks):
            for line in loop(0, step, LINE_BYTES):
                (upcoming + block * step + line).prefetch()
            read = self._reader(format, panel, block)
            for group, words, index, place in _groups(format, block):
                inputs = [token.inputs[index] for token in tokens]
                dots = self._isa.dots(
                    [partial(format.word, read, word) for word in words],
                    format.bits,
                    [(x.quants + place * format.group_weights).of(c_int32) for x in inputs],
                    [splat(x.offsets[place] if self._zero else 0, rows) for x in inputs],
                )
                scale = format.scale(read, group)
                for total, x, dot in zip(sums, inputs, dots, strict=True):
                    total.set(fma(dot.to(FLOAT), scale * x.scale, total))
                if format.minimum:
                    lowest = format.minimum(read, group)
                    for total, x in zip(sums, inputs, strict=True):
                        total.set(fma(lowest, x.offsets.of(c_float)[place], total))
        return sums

    def _store(self, sums: list[Variable], tokens: list[_Token], rows_left: Value) -> None:
        with when(rows_left >= self._isa.panel_rows):
            for total, token in zip(sums, tokens, strict=True):
                token.outputs[0] = total
        with when(rows_left < self._isa.panel_rows):
            for total, token in zip(sums, tokens, strict=True):
                token.outputs.store_first(rows_left, total)
