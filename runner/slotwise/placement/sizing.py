"""The sizes of a pool, and their bounds."""

from typing import NamedTuple

# libllama pads a pool to this, but clamps the batch first, which can abort.
CELL_BLOCK = 256
MAX_SLOTS = 256
# The first, unless memory is short.
BATCH_SIZES = (512, 256, 128)
# More cells than these rarely add speed, and a pool is resident from the start.
CPU_CELLS = 32_768
GPU_CELLS = 262_144


class Sizes(NamedTuple):
    cells: int
    # With the spare ones.
    slots: int
    batch_tokens: int
    threads: int


def round_up(count: int, block: int) -> int:
    return -(-count // block) * block
