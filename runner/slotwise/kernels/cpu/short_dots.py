"""Dot products of 16-bit numbers, with one scale for a whole row: Q8_0 on a CPU without VNNI.

    for each four columns:
        weights = the quants * their block's share of the row's scale
        dots += weights · each token's inputs                    a lane for each row
    sums = dots * the rows' scales * the token's scale

AVX2's product of bytes overflows on weights of 8 bits. Going to 16 bits leaves room to drop the
blocks' scales, and with them all float work from the loop. Rows and inputs are each scaled to a
fixed length, so by Cauchy and Schwarz no dot product overflows. That rounds the weights once more,
but rounds the inputs far less than blocks of bytes do, and the error in all is smaller.

Winograd's identity halves the multiplications: (w0 + x1)(w1 + x0) is
w0·x0 + w1·x1, but for w0·w1, which is one sum for each row, and x0·x1, one for each token. These
are called the excess.
"""

from collections.abc import Callable, Iterator
from ctypes import Structure, c_float, c_int16, c_int32, c_uint16, sizeof
from operator import add

from slotwise.kernels.cpu.isa import halves, joined, short_fractions, short_pairs
from slotwise.kernels.cpu.panels import Panel, PanelBlock
from slotwise.kernels.cpu.vectors import (
    FLOAT,
    INT16,
    INT32,
    Pointer,
    Value,
    Variable,
    fma,
    fold,
    in_register,
    intrinsic,
    loop,
    rounded,
    splat,
)

_BLOCK, _LANES = 32, 8
# Their product fits 32 bits. No weight then exceeds 12,200, so a weight plus an input fits 16.
_ROW_LENGTH, _INPUT_LENGTH = 69_000.0, 20_500.0
# Keeps the length of a row of zeros from being zero.
_TINY = 1e-30


class _InputHead(Structure):
    """A token's inputs follow it, each four in the order 0, 2, 1, 3."""

    _fields_ = (("scale", c_float), ("excess", c_int32))


class ShortDots:
    tile_tokens: tuple[int, ...] = (4, 2, 1)
    unpacks_above: int | None = 4
    step_columns = _BLOCK

    def adjust(self, panel: Panel) -> None:
        """Gives each row a scale, and turns each block's into what a quant of 128 is worth."""
        squares = Variable(splat(_TINY, panel.rows))
        for _, block in panel.blocks():
            squares.add(block.read("d", 0) * block.read("d", 0))
        # As if every quant were the largest.
        panel.row_scales[0] = scales = 128.0 * intrinsic("sqrt", squares * _BLOCK) / _ROW_LENGTH
        for _, block in panel.blocks():
            block.numbers("d", 0).of(c_int16)[0] = rounded(block.read("d", 0) * 128.0 / scales)
        excess = [Variable(splat(0, _LANES)) for _ in range(2)]
        for _, block in panel.blocks():
            for registers in _scaled_words(block):
                for total, (even, odd) in zip(excess, registers, strict=True):
                    total.add(short_pairs(even, odd))
        panel.row_sums[0] = joined(*excess)

    def input_bytes(self, columns: Value) -> Value:
        return sizeof(_InputHead) + 2 * columns

    def quantize(self, floats: Pointer, columns: Value, target: Pointer) -> None:
        squares, excess = Variable(splat(_TINY, _BLOCK)), Variable(splat(0, _LANES))
        for at in loop(0, columns, _BLOCK):
            values = floats.vector(at, _BLOCK)
            squares.set(fma(values, values, squares))
        head = target.of(_InputHead)
        head.scale = scale = intrinsic("sqrt", fold(add, squares)[0]) / _INPUT_LENGTH
        order = [first + offset for first in range(0, 16, 4) for offset in (0, 2, 1, 3)]
        inverse = 1.0 / scale
        for at in loop(0, columns, 16):
            shorts = rounded(floats.vector(at, 16) * inverse).to(INT16).pick(order)
            (head + 1).of(c_int16)[at] = shorts
            excess.add(short_pairs(shorts, shorts.pick([lane ^ 2 for lane in range(16)])))
        # Lanes come in pairs with the same sum, so only every other one counts.
        head.excess = fold(add, excess, period=2)[0]

    def unpack(self, panel: Panel, scratch: Pointer) -> None:
        for index, block in panel.blocks():
            for word, registers in enumerate(_scaled_words(block)):
                for half, (even, odd) in enumerate(registers):
                    place = _unpacked(scratch, index * 8 + word, half)
                    place[0], place[_LANES] = even.view(INT32), odd.view(INT32)

    def multiply(
        self,
        panel: Panel,
        scratch: Pointer | None,
        tokens: list[Pointer],
        each_step: Callable[[], None],
    ) -> list[Value]:
        heads = [token.of(_InputHead) for token in tokens]
        excess = halves(panel.row_sums.vector(0, panel.rows))
        dots = [[Variable(0 - of_rows - head.excess) for of_rows in excess] for head in heads]
        for index, block in panel.blocks():
            each_step()
            words = _unpacked_words(scratch, index) if scratch else _scaled_words(block)
            for word, registers in enumerate(words):
                for head, totals in zip(heads, dots, strict=True):
                    pairs = (head + 1).of(c_int32) + 2 * (index * 8 + word)
                    even_in, odd_in = (splat(pairs[n], _LANES).view(INT16) for n in (0, 1))
                    for total, (even, odd) in zip(totals, registers, strict=True):
                        total.set(in_register(total + short_pairs(even + odd_in, odd + even_in)))
        scales = panel.row_scales.vector(0, panel.rows)
        return [joined(*d).to(FLOAT) * (scales * h.scale) for d, h in zip(dots, heads, strict=True)]


def _scaled_words(block: PanelBlock) -> Iterator[list[tuple[Value, Value]]]:
    """For each word and each half of the panel, its first and third weights, and the other two."""
    shares = block.numbers("d", 0).of(c_uint16).vector(0, 2 * _LANES)
    doubled = halves(shares | shares << 16)
    for word in range(8):
        # A quant goes in the high byte, where it keeps its sign.
        yield [
            (short_fractions(quants << 8, share), short_fractions(quants & -256, share))
            for quants, share in zip(
                halves(block.read("qs", word).view(INT16)), doubled, strict=True
            )
        ]


def _unpacked_words(scratch: Pointer, index: Value) -> Iterator[list[tuple[Value, Value]]]:
    for word in range(8):
        places = [_unpacked(scratch, index * 8 + word, half) for half in (0, 1)]
        yield [
            (p.vector(0, _LANES).view(INT16), p.vector(_LANES, _LANES).view(INT16)) for p in places
        ]


def _unpacked(scratch: Pointer, word: Value, half: int) -> Pointer:
    return scratch.of(c_int32) + (2 * word + half) * 2 * _LANES
