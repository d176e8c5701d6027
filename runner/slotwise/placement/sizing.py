"""How large a pool to make: a pure function of sizes."""

from typing import NamedTuple

from slotwise.settings import Settings
from slotwise_protocol.errors import ErrorCode, SlotwiseError

# libllama pads a pool to this, but clamps the batch first, which can abort.
CELL_BLOCK = 256
MAX_SLOTS = 256
BATCH_TOKENS = 512
# More cells than these rarely add speed, and a pool is resident from the start.
CPU_CELLS = 32_768
GPU_CELLS = 262_144


class Footprint(NamedTuple):
    cell_bytes: int
    # Recurrent state, which is allocated for each slot whether it runs or not.
    slot_bytes: int


class Sizes(NamedTuple):
    cells: int
    slots: int
    batch_tokens: int
    threads: int


def choose_sizes(
    settings: Settings,
    footprint: Footprint,
    threads: int,
    host_bytes: int,
    gpu_bytes: int = 0,
    gpu_share: float = 0.0,
) -> Sizes:
    """Takes half of the memory that the weights leave. `gpu_share` of the pool is on GPUs."""
    shares = [(host_bytes, 1 - gpu_share), (gpu_bytes, gpu_share)]
    room = int(min(max(free, 0) / share for free, share in shares if share))
    cell_bytes, slot_bytes = (max(size, 1) for size in footprint)

    slots = settings.slots or max(1, min(MAX_SLOTS, room // 4 // slot_bytes))
    cap = max(GPU_CELLS if gpu_share == 1 else CPU_CELLS, _round_up(settings.ctx or 0))
    affordable = (room // 2 - slots * slot_bytes) // cell_bytes // CELL_BLOCK * CELL_BLOCK
    cells = _round_up(settings.kv_tokens or max(1, min(cap, affordable)))

    needed = cells * cell_bytes + slots * slot_bytes
    # Mapped weights can be paged out, so the smallest pool is always worth a try.
    if needed > room and (cells, slots) != (CELL_BLOCK, settings.slots or 1):
        raise SlotwiseError(
            ErrorCode.LOAD_FAILED,
            f"a pool of {cells:,} cells and {slots} slots needs {needed / 2**20:,.0f} MiB, and "
            f"the weights leave {room / 2**20:,.0f} MiB. Lower --kv-tokens or --slots",
        )
    return Sizes(cells, slots, min(BATCH_TOKENS, cells), threads)


def _round_up(cells: int) -> int:
    return -(-cells // CELL_BLOCK) * CELL_BLOCK
