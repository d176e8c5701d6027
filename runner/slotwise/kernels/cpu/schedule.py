"""Turns attention's mask into a schedule: which tokens read which cells together.

    for each tile of 32 tokens:                           threads claim tiles
        note each cell's viewers: a bit for each token that may see it
        sort the cells by their first viewer, then by how many they have
        cut them into chunks, wherever the viewers change enough

The sort brings together the cells of a shared prefix, wherever in the pool they lie. A mask serves
many layers, so this runs once a step.
"""

from ctypes import Structure, c_int32, c_int64, c_uint16, c_uint32, sizeof

from slotwise.kernels import ggml
from slotwise.kernels.cpu.team import LINE_BYTES, Team, whole_lines
from slotwise.kernels.cpu.vectors import (
    Pointer,
    Value,
    Variable,
    ceil_div,
    count_bits,
    loop,
    lowest_bit,
    minimum,
    set_bits,
    tiles,
    to_bits,
    when,
)

TILE_TOKENS = 32
CHUNK_CELLS = 48
# Starting another chunk costs each of its viewers about as much as this many cells do.
_CHUNK_COST = 8
_BUCKETS = TILE_TOKENS * TILE_TOKENS
# Minus infinity, in 16 bits.
_MASKED = 0xFC00


class Chunk(Structure):
    # `mixed` is true unless all its viewers see all its cells.
    _fields_ = (("start", c_int32), ("cells", c_int32), ("viewers", c_uint32), ("mixed", c_int32))


class _Counts(Structure):
    _fields_ = (("chunks", c_int64), ("bucket_ends", c_int32 * _BUCKETS))


def token_count(node: Pointer) -> Value:
    count: Value = node.ne[2] * node.ne[3]
    return count


def tile_count(node: Pointer) -> Value:
    return ceil_div(token_count(node), TILE_TOKENS)


def schedule_bytes(node: Pointer) -> Value:
    return LINE_BYTES + tile_count(node) * _tile_bytes(node.src[1].ne[1])


def _tile_bytes(pool: Value) -> Value:
    """`pool` is a count of cells. At worst each is a chunk, and is in a tile's three lists."""
    cell_bytes = sizeof(Chunk) + 3 * sizeof(c_uint32)
    # Viewers are read a whole vector at a time, so a line of them may follow the last.
    return whole_lines(sizeof(_Counts) + pool * cell_bytes + LINE_BYTES)


class Tile:
    """One tile's part of a schedule. The schedule begins with the size of the pool."""

    def __init__(self, node: Pointer, schedule: Pointer, index: Value, pool: Value) -> None:
        self.first_token = index * TILE_TOKENS
        self.tokens = minimum(token_count(node) - self.first_token, TILE_TOKENS)
        self.counts = (schedule + LINE_BYTES + index * _tile_bytes(pool)).of(_Counts)
        self.chunks = (self.counts + 1).of(Chunk)
        self.viewers_by_cell = (self.chunks + pool).of(c_uint32)
        # The cells in their sorted order, and the viewers of each.
        self.cells = self.viewers_by_cell + pool
        self.viewers = self.cells + pool

    @classmethod
    def of(cls, node: Pointer, schedule: Pointer, index: Value) -> "Tile":
        """A tile of a schedule that has been made."""
        return cls(node, schedule, index, schedule.of(c_int64)[0])


def make_schedule(node: Pointer, schedule: Pointer, team: Team) -> None:
    pool = node.src[1].ne[1]
    with when(team.thread == 0):
        schedule.of(c_int64)[0] = pool
    for index in team.claim(tile_count(node)):
        tile = Tile(node, schedule, index, pool)
        _note_viewers(node, tile, pool)
        _sort_cells(tile, pool)
        _cut_chunks(tile)


def _note_viewers(node: Pointer, tile: Tile, pool: Value) -> None:
    """Tokens come in slices. Each slice may have a list that says which cell each column is."""
    queries, mask, lists = node.src[0], node.src[3], node.src[5]
    for cell in loop(0, pool):
        tile.viewers_by_cell[cell] = 0
    for member in loop(0, tile.tokens):
        token = tile.first_token + member
        slice_, place = token // queries.ne[1], token % queries.ne[1]
        line = ggml.row(mask, place, 0, slice_ % mask.ne[3]).of(c_uint16)
        for first, columns in tiles(0, mask.ne[0], (32, 1)):
            for column in set_bits(to_bits(line.vector(first, columns) != _MASKED)):
                cell = Variable(first + column)
                with when(lists.given):
                    cell.set(ggml.row(lists, slice_).of(c_int32)[cell])
                with when((cell >= 0) & (cell < pool)):
                    tile.viewers_by_cell[cell] |= 1 << member


def _sort_cells(tile: Tile, pool: Value) -> None:
    """A counting sort. Prefixes nest, so the cells of one bucket all have the same viewers."""
    ends = tile.counts.bucket_ends

    def bucket_of(viewers: Value) -> Value:
        """By first viewer, and then with the most viewers first."""
        return (lowest_bit(viewers) + 1) * TILE_TOKENS - count_bits(viewers)

    for bucket in loop(0, _BUCKETS):
        ends[bucket] = 0
    for cell in loop(0, pool):
        with when((viewers := tile.viewers_by_cell[cell]) != 0):
            ends[bucket_of(viewers)] += 1
    total = Variable(0)
    for bucket in loop(0, _BUCKETS):
        size, ends[bucket] = ends[bucket], total
        total.add(size)
    for cell in loop(0, pool):
        with when((viewers := tile.viewers_by_cell[cell]) != 0):
            place = ends[bucket_of(viewers)]
            tile.cells[place], tile.viewers[place] = cell, viewers
            ends[bucket_of(viewers)] = place + 1


def _cut_chunks(tile: Tile) -> None:
    """All the viewers of a chunk go over all its cells, so a bucket joins one only if that pays."""
    chunks, start = Variable(0), Variable(0)
    # Of the last chunk. It counts as full when no more may join it.
    cells, viewers = Variable(CHUNK_CELLS), Variable(0)
    for bucket in loop(0, _BUCKETS):
        stop = tile.counts.bucket_ends[bucket]
        with when(start < stop):
            more, theirs = minimum(stop - start, CHUNK_CELLS - cells), tile.viewers[start]
            together = count_bits(viewers | theirs) * (cells + more)
            apart = count_bits(viewers) * cells + count_bits(theirs) * (more + _CHUNK_COST)
            with when(together > apart):
                cells.set(CHUNK_CELLS)
        for place in loop(start, stop):
            with when(cells == CHUNK_CELLS):
                tile.chunks[chunks].start, tile.chunks[chunks].mixed = place, 0
                chunks.add(1)
                cells.set(0)
                viewers.set(tile.viewers[place])
            chunk = tile.chunks[chunks - 1]
            with when(tile.viewers[place] != viewers):
                chunk.mixed = 1
            cells.add(1)
            viewers.set(viewers | tile.viewers[place])
            chunk.cells, chunk.viewers = cells, viewers
        start.set(stop)
    tile.counts.chunks = chunks
