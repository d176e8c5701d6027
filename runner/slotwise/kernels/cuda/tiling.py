"""Cuts a batch's attention into items, and decides what is computed in pieces first."""

from typing import NamedTuple

import numpy as np

from slotwise.kernels.cuda.attention import BLOCK, PIECES, PROMPTS, SEGMENT, Heads
from slotwise.kernels.cuda.pool import CellTable, Numbers

# A longer run fills tiles, and processors, by itself.
_SHORT_TOKENS = 32
# A prefix is worth a pass of its own from this many blocks on.
_LEAST_BLOCKS = 2
# Beyond this many sequences, sharing a prefix with more saves little.
_TILE_SEQUENCES = 16
# A run that holds over this share of what the short runs must read would keep the rest waiting.
_STRAGGLER = 1 / 32


class Runs(NamedTuple):
    """By run. `first` is the row of its first token in the batch."""

    first: Numbers
    length: Numbers
    slot: Numbers
    position: Numbers


def spread(counts: Numbers) -> tuple[Numbers, Numbers]:
    """For things that have so many parts each: every part's owner, and its number in that owner."""
    owner = np.repeat(np.arange(len(counts), dtype=np.int32), counts)
    return owner, np.arange(len(owner), dtype=np.int32) - (np.cumsum(counts) - counts)[owner]


class Tiling:
    def __init__(self, runs: Runs, table: CellTable, most_pieces: int) -> None:
        """`most_pieces` must allow each token two."""
        self._runs = runs
        self._start, groups = _covered(runs, table)
        members = np.flatnonzero(self._start)
        members = members[np.argsort(groups[members], kind="stable")]
        owner, offset = spread(runs.length[members])
        # The tokens that have pieces, group by group.
        self.order = runs.first[members][owner] + offset
        self._pieces = np.minimum(-(-self._start // SEGMENT), most_pieces // max(1, len(owner)))
        by_token = self._pieces[members][owner]
        self.first_pieces = np.cumsum(by_token) - by_token
        self._firsts = np.flatnonzero(np.diff(groups[members][owner], prepend=-1))
        self._leaders = members[owner[self._firsts]]

    def items(self, heads: Heads, which: int) -> Numbers:
        """Rows of `attention.ITEM`. The longest come first, so that processors end together."""
        runs, tile = self._runs, heads.tile_tokens(which)
        if which == PIECES:
            found = self._piece_items(tile)
        else:
            wanted = (runs.length > 1) == (which == PROMPTS)
            run, number = spread(-(-runs.length // tile) * wanted)
            offset = number * tile
            count = np.minimum(tile, runs.length[run] - offset)
            place = runs.slot[run], self._start[run], runs.position[run] + offset + count
            found = np.stack([runs.first[run] + offset, count, *place, self._pieces[run]], 1)
        return found[np.argsort(found[:, 3] - found[:, 4])]

    def _piece_items(self, tile: int) -> Numbers:
        sizes, pieces = np.diff(self._firsts, append=len(self.order)), self._pieces[self._leaders]
        group, number = spread(-(-sizes // tile) * pieces)
        run = self._leaders[group]
        offset, piece = number // pieces[group] * tile, number % pieces[group]
        # Where there is no room for a piece for each segment, the first takes several.
        segment = -(-self._start[run] // SEGMENT) - pieces[group] + piece
        start = np.where(piece > 0, segment * SEGMENT, 0)
        end = np.minimum(self._start[run], (segment + 1) * SEGMENT)
        tokens = self._firsts[group] + offset, np.minimum(tile, sizes[group] - offset)
        return np.stack([*tokens, self._runs.slot[run], start, end, piece], 1)


def _covered(runs: Runs, table: CellTable) -> tuple[Numbers, Numbers]:
    """How many of each run's positions are in pieces, and a number for those that share them."""
    short = runs.length <= _SHORT_TOKENS
    covered, groups = np.zeros_like(runs.position), np.zeros_like(runs.position)
    least = _LEAST_BLOCKS * BLOCK
    sharing = np.flatnonzero(short & (runs.position >= least))
    if len(sharing) > 1:
        sharing = sharing[table.owners[table.cells[runs.slot[sharing], least - 1]] > 1]
    if len(sharing) > 1:
        covered[sharing], groups[sharing] = _shared(
            runs.slot[sharing], runs.position[sharing], table
        )
    left = (runs.position - covered) * short
    alone = np.flatnonzero(left > max(SEGMENT // 2, _STRAGGLER * left.sum()))
    covered[alone], groups[alone] = runs.position[alone] // BLOCK * BLOCK, len(table.owners) + alone
    return covered, groups


def _shared(slots: Numbers, lengths: Numbers, table: CellTable) -> tuple[Numbers, Numbers]:
    """For each slot, the prefix that saves the most reading, and the cell that it ends in."""
    # A cell stands for all that lies before it. Long prefixes are tried at fewer lengths.
    longest = int(lengths.max())
    step = BLOCK * -(-longest // (BLOCK * 64))
    ends = np.arange(step, longest + 1, step, dtype=np.int32)
    cells = table.cells[slots[:, None], ends - 1]
    held = (ends <= lengths[:, None]) & (table.owners[cells] > 1)
    _, inverse, counts = np.unique(cells[held], return_inverse=True, return_counts=True)
    sharers = np.ones(cells.shape)
    sharers[held] = np.minimum(counts, _TILE_SEQUENCES)[inverse]
    saved = ends * (1 - 1 / sharers)
    best = np.arange(len(slots)), saved.argmax(1)
    return np.where(saved[best] > 0, ends[best[1]], 0), cells[best]
