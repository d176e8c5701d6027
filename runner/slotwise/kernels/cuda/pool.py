"""Which cell holds each position of each slot: the host's copy of the device's table.

Invariants:
- A cell's `owners` is the number of slots that hold it, and it is free exactly when that is 0.
  So the cells in use are the ledger's count.
- Two slots that hold one cell hold it at one position, and share all the cells before it.
"""

import numpy as np
from numpy.typing import NDArray

Numbers = NDArray[np.int32]


class CellTable:
    def __init__(self, cells: int, slots: int, window: int) -> None:
        self.cells = np.zeros((slots, window), np.int32)
        self.lengths = np.zeros(slots, np.int32)
        self.owners = np.zeros(cells, np.int32)
        # A stack, with the next to be used on top.
        self._free = np.arange(cells, dtype=np.int32)[::-1].copy()
        self.free_cells = cells

    def fork(self, source: int, target: int, length: int) -> None:
        assert not self.lengths[target] and length <= self.lengths[source]
        self.cells[target, :length] = shared = self.cells[source, :length]
        self.owners[shared] += 1
        self.lengths[target] = length

    def trim(self, slot: int, length: int) -> None:
        released = self.cells[slot, length : self.lengths[slot]][::-1]
        self.lengths[slot] -= len(released)
        self.owners[released] -= 1
        freed = released[self.owners[released] == 0]
        self._free[self.free_cells : self.free_cells + len(freed)] = freed
        self.free_cells += len(freed)

    def extend(self, slots: Numbers, positions: Numbers) -> Numbers:
        """A new cell for each token. A slot's tokens must go on from where it ends."""
        assert len(slots) <= self.free_cells, "the ledger miscounts"
        self.free_cells -= len(slots)
        taken = self._free[self.free_cells : self.free_cells + len(slots)][::-1]
        self.cells[slots, positions] = taken
        self.owners[taken] = 1
        np.maximum.at(self.lengths, slots, positions + 1)
        return taken
