"""Attention over our own pool. A table gives the cell of each position of each slot.

A program takes a few tokens, with all the heads of one K/V head:

    for each saved piece:                  merge it
    for each segment of 1,024 positions:
        for each block of positions:       scores, running softmax, weighted values
        merge the segment

It runs in three passes. The first computes pieces and saves them: of a prefix, for many sequences
at once, or of a long sequence, on many processors at once. The other two, for prompts and for
single tokens, go on from those. Blocks and segments lie at fixed positions, every sum is a matrix
product, and segments merge in order, so no way of sharing the work changes a bit.
"""

import math
from typing import NamedTuple

import triton.language as tl
from triton import next_power_of_2

from slotwise.kernels.cuda.device import Array, Device, Launch, jit
from slotwise.kernels.cuda.values import QUANT_GROUP

# Pieces end at multiples of BLOCK, and none but a sequence's first crosses a multiple of SEGMENT.
BLOCK, SEGMENT = 64, 1024
# The positions in one turn of the inner loop.
_CELLS = 32
MOST_GROUP, MOST_WIDTH = 16, 512
PIECES, PROMPTS, STREAMS = range(3)
# The numbers of an item, which is one tile's work.
ITEM = ("first", "count", "slot", "start", "end", "piece")
_ITEM_SIZE, _SEGMENT = tl.constexpr(len(ITEM)), tl.constexpr(SEGMENT)
# Finite, so that two of them have a difference.
_NOTHING = tl.constexpr(-1e30)


class Heads(NamedTuple):
    queries: int
    keys: int
    width: int

    @property
    def group(self) -> int:
        return self.queries // self.keys

    def tile_rows(self, which: int) -> int:
        most = 16384 // next_power_of_2(self.width)
        return int(min(most, (64, 128, 16)[which]))

    def tile_tokens(self, which: int) -> int:
        return 1 if which == STREAMS else self.tile_rows(which) // self.group


class Attention(NamedTuple):
    heads: Heads
    # The positions that a token sees, its own included. 0 is all.
    window: int
    # Queries come scaled: for 2**score, or with a softcap for its tanh.
    softcap: float


class Work(NamedTuple):
    """A batch's lists, as `tiling` makes them."""

    # By pass: the number of items, and the items.
    counts: tuple[Array, ...]
    items: tuple[Array, ...]
    # The tokens that the first pass's items refer to.
    order: Array
    # By token.
    positions: Array
    first_pieces: Array
    table: Array
    # For each piece and head: the weighted values, and then the top score and the total weight.
    piece_values: Array
    piece_sums: Array


def launches(
    device: Device, layer: Attention, work: Work, arrays: tuple[Array | None, ...], size: int
) -> list[Launch]:
    """`arrays` are queries, keys, their scales, values, their scales, sinks and the output."""
    heads, found = layer.heads, []
    padded = max(16, next_power_of_2(heads.width))
    shape = *heads, padded, math.gcd(QUANT_GROUP, heads.width), _CELLS
    for which in (PIECES, PROMPTS, STREAMS) if size > 1 else (PIECES, STREAMS):
        rows = heads.tile_rows(which)
        lists = work.counts[which], work.items[which], work.order if which == PIECES else None
        shared = work.positions, work.first_pieces, work.table, work.piece_values, work.piece_sums
        constants = work.table.shape[1], *shape, rows, layer.window, layer.softcap
        # A program that finds no item still costs time, so rare crowds of items take turns.
        likely = (max(32, size // 8), size // heads.tile_tokens(PROMPTS) + 16, min(size, 1024))
        grid = heads.keys, likely[which] if device.capability else 1
        arguments = *lists, *shared, *arrays, *constants
        # Streams wait on memory, so it pays to run three of their programs on each processor.
        registers = 168 if which == STREAMS and padded <= 128 else None
        found.append(Launch(attend, grid, arguments, max(4, rows // 16), 5, registers))
    return found


@jit
def _merge(
    top: tl.tensor,
    total: tl.tensor,
    acc: tl.tensor,
    next_top: tl.tensor,
    next_total: tl.tensor,
    next_acc: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Merging with a state that has seen nothing changes no bit."""
    new_top = tl.maximum(top, next_top)
    fade, next_fade = tl.exp2(top - new_top), tl.exp2(next_top - new_top)
    acc = acc * fade[:, None] + next_acc * next_fade[:, None]
    return new_top, total * fade + next_total * next_fade, acc


@jit
def _load_cells(
    pool: tl.tensor,
    scales: tl.tensor,
    heads: tl.tensor,
    valid: tl.tensor,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    GROUP: tl.constexpr,
) -> tl.tensor:
    column = tl.arange(0, PADDED)[None, :]
    numbers = tl.load(pool + heads[:, None] * WIDTH + column, valid[:, None] & (column < WIDTH), 0)
    if scales is not None:
        group = tl.arange(0, PADDED // GROUP)[None, :]
        inside = valid[:, None] & (group < WIDTH // GROUP)
        scale = tl.load(scales + heads[:, None] * (WIDTH // GROUP) + group, inside, 0)
        spread = tl.broadcast_to(scale[:, :, None], (heads.shape[0], PADDED // GROUP, GROUP))
        numbers = numbers.to(tl.float16) * tl.reshape(spread, (heads.shape[0], PADDED))
    return numbers


@jit
def _load_piece(
    piece_values: tl.tensor,
    piece_sums: tl.tensor,
    place: tl.tensor,
    live: tl.tensor,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    column = tl.arange(0, PADDED)[None, :]
    top = tl.load(piece_sums + 2 * place, live, _NOTHING)
    total = tl.load(piece_sums + 2 * place + 1, live, 0.0)
    inside = live[:, None] & (column < WIDTH)
    return top, total, tl.load(piece_values + place[:, None] * WIDTH + column, inside, 0.0)


@jit
def attend(
    item_count: tl.tensor,
    items: tl.tensor,
    order: tl.tensor,
    positions: tl.tensor,
    first_pieces: tl.tensor,
    table: tl.tensor,
    piece_values: tl.tensor,
    piece_sums: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    key_scales: tl.tensor,
    values: tl.tensor,
    value_scales: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    table_width: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    GROUP: tl.constexpr,
    CELLS: tl.constexpr,
    ROWS: tl.constexpr,
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
) -> None:
    """With an `order`, an item's result is saved as piece number `piece` of each of its tokens.

    Without, its tokens follow each other, and have `piece` pieces that cover all before `start`.
    """
    kv_head, row, column = tl.program_id(0), tl.arange(0, ROWS), tl.arange(0, PADDED)[None, :]
    head = kv_head * (HEADS // KV_HEADS) + row % (HEADS // KV_HEADS)
    for number in range(tl.program_id(1), tl.load(item_count), tl.num_programs(1)):
        item = items + number * _ITEM_SIZE
        start, end, piece = tl.load(item + 3), tl.load(item + 4), tl.load(item + 5)
        cells = table + tl.load(item + 2).to(tl.int64) * table_width
        live = row // (HEADS // KV_HEADS) < tl.load(item + 1)
        token = tl.load(item) + row // (HEADS // KV_HEADS)
        if order is not None:
            token = tl.load(order + token, live, 0)
        position = tl.load(positions + token, live, 1 << 30)
        at, inside = (
            (token * HEADS + head)[:, None] * WIDTH + column,
            live[:, None] & (column < WIDTH),
        )
        query = tl.load(queries + at, inside, 0.0)
        first_piece = tl.load(first_pieces + token, live, 0)

        all_top = tl.full((ROWS,), _NOTHING, tl.float32)
        all_total, all_acc = tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS, PADDED), tl.float32)
        covered = start
        if order is None:
            # A last piece that ends inside a segment is not merged, but gone on with.
            piece -= (covered % _SEGMENT != 0).to(tl.int32)
            for done in tl.range(0, piece, num_stages=1):
                place = (first_piece + done) * HEADS + head
                top, total, acc = _load_piece(piece_values, piece_sums, place, live, WIDTH, PADDED)
                all_top, all_total, all_acc = _merge(all_top, all_total, all_acc, top, total, acc)
        place = (first_piece + piece) * HEADS + head
        if WINDOW > 0:
            start = tl.maximum(start, (tl.min(position) - WINDOW + 1) // CELLS * CELLS)

        for segment in range(start // _SEGMENT, tl.cdiv(end, _SEGMENT)):
            resumed = tl.where(live, covered, 0) > segment * _SEGMENT
            top, total, acc = _load_piece(piece_values, piece_sums, place, resumed, WIDTH, PADDED)
            totals = total[:, None] + tl.zeros((ROWS, 16), tl.float32)
            low = tl.maximum(start, segment * _SEGMENT)
            for block in range(low, tl.minimum(end, (segment + 1) * _SEGMENT), CELLS):
                seen = block + tl.arange(0, CELLS)
                heads = tl.load(cells + seen, seen < end, 0).to(tl.int64) * KV_HEADS + kv_head
                key = _load_cells(keys, key_scales, heads, seen < end, WIDTH, PADDED, GROUP)
                score = tl.dot(query, tl.trans(key))
                if SOFTCAP > 0:
                    score = (1 - 2 / (tl.exp(2 * score) + 1)) * (SOFTCAP * 1.44269504)
                visible = seen[None, :] <= position[:, None]
                if WINDOW > 0:
                    visible &= seen[None, :] > position[:, None] - WINDOW
                score = tl.where(visible, score, float("-inf"))
                new_top = tl.maximum(top, tl.max(score, 1))
                weight = tl.exp2(score - new_top[:, None]).to(tl.float16)
                fade, top = tl.exp2(top - new_top)[:, None], new_top
                totals = tl.dot(weight, tl.full((CELLS, 16), 1.0, tl.float16), totals * fade)
                value = _load_cells(values, value_scales, heads, seen < end, WIDTH, PADDED, GROUP)
                acc = tl.dot(weight, value, acc * fade)
            total = tl.max(totals, 1)
            all_top, all_total, all_acc = _merge(all_top, all_total, all_acc, top, total, acc)

        if order is not None:
            tl.store(piece_sums + 2 * place, all_top, live)
            tl.store(piece_sums + 2 * place + 1, all_total, live)
            tl.store(piece_values + place[:, None] * WIDTH + column, all_acc, inside)
        else:
            if sinks is not None:
                all_total += tl.exp2(tl.load(sinks + head) * 1.44269504 - all_top)
            tl.store(out + at, all_acc * (1 / all_total)[:, None], inside)
