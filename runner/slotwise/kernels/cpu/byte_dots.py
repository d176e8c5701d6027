"""Dot products of bytes, with a scale for each small group: the usual way to multiply a panel.

    for each group of 32 or 16 columns:
        dots = the group's quants · each token's quants          a lane for each row
        sums += dots * the rows' scales * the token's scale

Inputs are quantized in blocks of 32, as ggml does for Q8_0. Its K-quants get one scale for 256.
"""

from collections.abc import Callable, Iterator
from ctypes import Structure, c_float, c_int8, c_int32, sizeof
from functools import partial
from operator import add
from typing import NamedTuple

from slotwise.kernels.cpu.isa import InstructionSet, byte_pairs, halves, joined, short_pairs
from slotwise.kernels.cpu.panels import Panel
from slotwise.kernels.cpu.vectors import (
    FLOAT,
    INT16,
    INT32,
    Pointer,
    Value,
    Variable,
    fma,
    fold,
    loop,
    maximum,
    rounded,
    splat,
)
from slotwise.kernels.formats import Format

_BLOCK = 32


class _InputBlock(Structure):
    # For each group, what the format's zero takes off a dot, or what its minimum is multiplied by.
    _fields_ = (("quants", c_int8 * _BLOCK), ("scale", c_float), ("offsets", c_int32 * 2))


class _Group(NamedTuple):
    """Each part is read only when it is due, since the registers cannot hold them all."""

    # Its place among all the groups of a row.
    number: Value
    words: list[Callable[[], Value]]
    scale: Callable[[], Value]
    # Never read, if the format has none.
    minimum: Callable[[], Value]


class ByteDots:
    def __init__(self, isa: InstructionSet, format: Format) -> None:
        self._isa, self._format = isa, format
        self._words = format.group_weights // 4
        self.tile_tokens: tuple[int, ...] = (6, 4, 2, 1) if isa.registers == 32 else (4, 2, 1)
        self.unpacks_above = 8 if format.bits < 8 else None
        self.step_columns = format.group_weights

    def adjust(self, panel: Panel) -> None:
        """The instructions want unsigned weights."""
        if self._format.signed:
            for _, block in panel.blocks():
                for word in range(self._words):
                    block.numbers("qs", word)[0] = block.read("qs", word) ^ 0x80808080

    def input_bytes(self, columns: Value) -> Value:
        return columns // _BLOCK * sizeof(_InputBlock)

    def quantize(self, floats: Pointer, columns: Value, target: Pointer) -> None:
        format, blocks = self._format, target.of(_InputBlock)
        # Two loops, as the long chain from a block's largest value to its sum would stall one.
        for index in loop(0, columns // _BLOCK):
            # Compared as integers, a NaN is the largest, so it reaches the outputs.
            sizes = abs(floats.vector(index * _BLOCK, _BLOCK)).view(INT32)
            blocks[index].scale = fold(maximum, sizes).view(FLOAT)[0] * (1 / 127)
        for index in loop(0, columns // _BLOCK):
            block = blocks[index]
            inverse = 1.0 / maximum(scale := block.scale, 1e-30)
            block.quants[0] = quants = rounded(floats.vector(index * _BLOCK, _BLOCK) * inverse)
            for place, first in enumerate(range(0, _BLOCK, format.group_weights)):
                total = fold(add, quants.pick(range(first, first + format.group_weights)))[0]
                if format.minimum:
                    block.offsets.of(c_float)[place] = 0.0 - total.to(FLOAT) * scale
                else:
                    block.offsets[place] = total * -format.zero

    def unpack(self, panel: Panel, scratch: Pointer) -> None:
        """To a byte for each quant, and floats for the scales."""
        for group in self._packed_groups(panel):
            parts = [*group.words, group.scale]
            if self._format.minimum:
                parts.append(group.minimum)
            for place, read in zip(self._places(scratch, group.number), parts, strict=False):
                place[0] = read()

    def multiply(
        self,
        panel: Panel,
        scratch: Pointer | None,
        tokens: list[Pointer],
        each_step: Callable[[], None],
    ) -> list[Value]:
        format, groups = self._format, _BLOCK // self._format.group_weights
        sums = [Variable(splat(0.0, panel.rows)) for _ in tokens]
        source = self._unpacked_groups(panel, scratch) if scratch else self._packed_groups(panel)
        for group in source:
            each_step()
            inputs = [token.of(_InputBlock)[group.number // groups] for token in tokens]
            place = group.number % groups
            dots, scale = self._dots(group, inputs, place), group.scale()
            for total, block, dot in zip(sums, inputs, dots, strict=True):
                total.set(fma(dot.to(FLOAT), scale * block.scale, total))
            if format.minimum:
                lowest = group.minimum()
                for total, block in zip(sums, inputs, strict=True):
                    total.set(fma(lowest, block.offsets.of(c_float)[place], total))
            if format.block_weights > _BLOCK and not scratch:
                # Otherwise LLVM puts off the float work of all a block's groups until its end.
                for total in sums:
                    total.set(self._isa.pin(total))
        return list(sums)

    def _dots(self, group: _Group, inputs: list[Pointer], place: Value) -> list[Value]:
        """Each token's integer dots with a group. `place` is the group's, in an input's block."""
        isa, format = self._isa, self._format
        starts = [0 if format.minimum else block.offsets[place] for block in inputs]
        totals = [[splat(start, isa.lanes)] * 2 for start in starts]
        # Without VNNI, pairs of products are summed in 16 bits, which hold only so many words'.
        most_words = 32767 // (2 * 127 * (2**format.bits - 1))
        pairs: dict[tuple[int, int], Value] = {}
        for word, read in enumerate(group.words):
            registers = halves(read())
            for token, (block, total) in enumerate(zip(inputs, totals, strict=True)):
                four = splat(block.quants.of(c_int32)[place * self._words + word], isa.lanes)
                for half, weights in enumerate(registers):
                    if isa.vnni:
                        total[half] = isa.pin(isa.add_quads(total[half], weights, four))
                        continue
                    products = byte_pairs(weights, four) + pairs.pop((token, half), 0)
                    if (word + 1) % most_words and word + 1 < self._words:
                        pairs[token, half] = isa.pin(products)
                    else:
                        ones = splat(1, products.lanes).to(INT16)
                        total[half] = isa.pin(total[half] + short_pairs(products, ones))
        return [joined(*total) for total in totals]

    def _packed_groups(self, panel: Panel) -> Iterator[_Group]:
        format, count = self._format, self._format.block_weights // self._format.group_weights
        for index, block in panel.blocks():
            for group in range(count):
                words = range(group * self._words, (group + 1) * self._words)
                yield _Group(
                    index * count + group,
                    [partial(format.word, block.read, word) for word in words],
                    partial(format.scale, block.read, group),
                    partial(format.minimum or format.scale, block.read, group),
                )

    def _unpacked_groups(self, panel: Panel, scratch: Pointer) -> Iterator[_Group]:
        count = self._format.block_weights // self._format.group_weights
        for number in loop(0, panel.block_count * count):
            places = self._places(scratch, number)
            *words, scale, lowest = (partial(place.vector, 0, panel.rows) for place in places)
            yield _Group(number, list(words), scale, lowest)

    def _places(self, scratch: Pointer, number: Value) -> list[Pointer]:
        """Of an unpacked group's words, then of its scale, and then of any minimum."""
        rows, vectors = self._isa.panel_rows, self._words + 1 + bool(self._format.minimum)
        kinds = [c_int32] * self._words + [c_float] * 2
        return [scratch.of(kind) + (number * vectors + at) * rows for at, kind in enumerate(kinds)]
