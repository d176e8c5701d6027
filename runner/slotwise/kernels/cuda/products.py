"""The product of a batch's rows and a matrix: one kernel, for every format, and for experts.

A token's bits depend on nothing but its own input. Each segment of the columns is summed in order,
16 at a time, whatever the tile, and `tiles.py` runs only those tiles that are seen to do so.
"""

from dataclasses import dataclass
from typing import NamedTuple

import triton.language as tl
from triton import cdiv

from slotwise.kernels.cuda.device import Array, Blocks, Launch, jit
from slotwise.kernels.cuda.experts import Routing
from slotwise.kernels.cuda.matrices import Matrix, read_weights

# What a gated product writes is smaller by this, so that it fits in F16.
GLU_SCALE = 16.0
# Segments start at multiples of this, which no tile's columns exceed.
_SEGMENT_STEP = 256


@dataclass(frozen=True, slots=True)
class Product:
    matrix: Matrix
    # F16 [size, columns], or with a routing also [size, used, columns].
    inputs: Array
    # The true inputs are those times these: F32 for each row, or one number for all.
    scales: Array | float
    # F32 [size, segments, rows], whose segments are yet to be added, in order. With a routing it is
    # [size, used, rows]. A gated matrix gives F16, with `outputs` in place of `rows`.
    out: Array
    # Its first number is how many tokens there are. Later rows are neither read nor written.
    count: Array
    routing: Routing | None = None

    @property
    def size(self) -> int:
        return self.inputs.shape[0]


class Tile(NamedTuple):
    """The work of one program, and how it is compiled."""

    tokens: int
    rows: int
    # For each turn of its loop.
    columns: int
    warps: int
    stages: int
    # Whether it reads the F16 copy of quantized weights.
    halves: bool = False
    # See `_reordered`.
    reordered: bool = False
    # Whether sm_90's copy engine fetches the operands. It takes only F16, and gathers no rows.
    bulk: bool = False


def launch(product: Product, tile: Tile) -> Launch:
    matrix, scales, routing = product.matrix, product.scales, product.routing
    layout, inputs, out, count = matrix.layout, product.inputs, product.out, product.count
    weights, *form = matrix.arguments(halves=tile.halves)
    gain = matrix.gain * (1.0 if isinstance(scales, Array) else scales)
    token_tiles, loads, choices, sharing = cdiv(product.size, tile.tokens), None, None, 1
    if routing:
        _, loads, choices = routing
        total = product.size * routing.used
        # Each expert's last tile may be nearly empty.
        token_tiles = min(total, (total + layout.experts * (tile.tokens - 1)) // tile.tokens)
        sharing = routing.used if len(inputs.shape) == 2 else 1
    segment = cdiv(layout.columns, layout.segments * _SEGMENT_STEP) * _SEGMENT_STEP
    blocks: list[Blocks | None] = [None, None]
    if tile.bulk and not routing:
        whole = weights.view(weights.dtype, 16 * layout.panels, layout.columns)
        blocks = [Blocks(whole, tile.rows, tile.columns), Blocks(inputs, tile.tokens, tile.columns)]
    arguments = (
        *blocks,
        *(weights, inputs, scales if isinstance(scales, Array) else None, out, count),
        *(loads, choices, sharing, gain, layout.outputs, layout.panels, weights.shape[1]),
        *(layout.columns, segment, loads.shape[0] if loads else 0, layout.glu, GLU_SCALE),
        *(tile.tokens, tile.rows, tile.columns, tile.reordered and form[0] < 16, *form),
    )
    # Programs that run at the same time then share their weights, which are read from memory once.
    grid = token_tiles, cdiv(layout.rows, tile.rows), layout.segments
    return Launch(multiply, grid, arguments, tile.warps, tile.stages)


@jit
def multiply(
    weight_blocks: tl.tensor,
    input_blocks: tl.tensor,
    weights: tl.tensor,
    inputs: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    loads: tl.tensor,
    choices: tl.tensor,
    sharing: tl.tensor,
    gain: tl.tensor,
    outputs: tl.tensor,
    panels: tl.tensor,
    panel_items: tl.tensor,
    columns: tl.tensor,
    segment_columns: tl.tensor,
    EXPERTS: tl.constexpr,
    GLU: tl.constexpr,
    GLU_SCALE: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    REORDERED: tl.constexpr,
    BITS: tl.constexpr,
    GROUPS: tl.constexpr,
    ZERO: tl.constexpr,
    MINIMUMS: tl.constexpr,
    FLOATING: tl.constexpr,
) -> None:
    """One program: a tile of tokens that use the same expert, by a tile of rows, over one segment.

    The weights are the left operand, which the matrix units of every card can take from registers.
    """
    tile = tl.program_id(0)
    if loads is None:
        expert, start, end = 0, tile * TOKENS, tl.load(count)
    else:
        expert, start, end = _place_among_experts(loads, tile, EXPERTS, TOKENS)
    if start < end:
        target = start + tl.arange(0, TOKENS)
        live = target < end
        source = target
        if loads is not None:
            target = tl.load(choices + target, live, 0)
            source = target // sharing
        first_panel = tl.program_id(1) * (ROWS // 16)
        panel = tl.arange(0, ROWS // 16)
        panel_live = first_panel + panel < panels
        weights += (expert * panels + first_panel).to(tl.int64) * panel_items
        segment = tl.program_id(2)
        last = tl.minimum(columns, (segment + 1) * segment_columns)
        sums = tl.zeros((ROWS, TOKENS), tl.float32)
        for first in range(segment * segment_columns, last, COLUMNS):
            if weight_blocks is not None:
                left = weight_blocks.load([first_panel * 16, first])
                right = input_blocks.load([start, first])
            else:
                left = read_weights(
                    weights, panel, panel_live, first, last, columns,
                    COLUMNS, BITS, GROUPS, ZERO, MINIMUMS, FLOATING,
                )  # fmt: skip
                column = first + tl.arange(0, COLUMNS)[None, :]
                mask = live[:, None] & (column < last)
                right = tl.load(inputs + source[:, None] * columns + column, mask, 0.0)
            if REORDERED:
                left, right = _reordered(left), _reordered(right)
            sums = tl.dot(left, tl.trans(right), sums)
        if scales is None:
            sums *= gain
        else:
            sums *= (tl.load(scales + source, live, 0.0) * gain)[None, :]
        if GLU is not None:
            sums = (_gated(sums, GLU) * (1 / GLU_SCALE)).to(tl.float16)
        output = tl.program_id(1) * sums.shape[0] + tl.arange(0, sums.shape[0])[:, None]
        at = (target * tl.num_programs(2) + segment).to(tl.int64)[None, :] * outputs + output
        tl.store(out + at, sums, live[None, :] & (output < outputs))


@jit
def _place_among_experts(
    loads: tl.tensor, tile: tl.tensor, EXPERTS: tl.constexpr, TOKENS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A tile's expert, its first place in the sorted choices, and the end of that expert's."""
    index = tl.arange(0, EXPERTS)
    load = tl.load(loads + index)
    tiles = (load + TOKENS - 1) // TOKENS
    earlier = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(earlier.to(tl.int32))
    start = tile * TOKENS + tl.sum(tl.where(earlier, load - tiles * TOKENS, 0))
    return expert, start, tl.sum(tl.where(index <= expert, load, 0))


@jit
def _reordered(operand: tl.tensor) -> tl.tensor:
    """Undoes a choice of Triton's, at no cost.

    Where each warp multiplies by itself, and an operand was unpacked, Triton sums every other pair
    of 32 columns and then the rest. After this, those are the first 16 columns and the second 16.
    """
    pairs = tl.reshape(operand, (operand.shape[0], operand.shape[1] // 32, 2, 8, 2))
    return tl.reshape(tl.permute(pairs, (0, 1, 3, 2, 4)), operand.shape)


@jit
def _gated(sums: tl.tensor, GLU: tl.constexpr) -> tl.tensor:
    ROWS: tl.constexpr = sums.shape[0]
    TOKENS: tl.constexpr = sums.shape[1]
    gate, up = tl.split(tl.permute(tl.reshape(sums, (ROWS // 16, 2, 8, TOKENS)), (0, 2, 3, 1)))
    steepness = gate
    if GLU == "gelu":
        # (1 + tanh(x)) / 2 is the sigmoid of 2 * x.
        steepness = 1.5957691216057308 * gate * (1.0 + 0.044715 * gate * gate)
    gated = gate / (1.0 + tl.exp2(steepness * -1.4426950408889634)) * up
    return tl.reshape(gated, (ROWS // 2, TOKENS))
