"""The memory plan for a model that slotwise's GPU kernels run, all of it on one card.

Those allocate everything before the first request, so the plan's bytes are exact.
"""

from collections.abc import Callable
from typing import NamedTuple

from slotwise.placement.machine import Gpu
from slotwise.placement.search import USEFUL_CELLS
from slotwise.placement.sizing import CELL_BLOCK, GPU_CELLS, round_up
from slotwise.settings import RunnerSettings

MOST_SLOTS, MOST_TOKENS = 1024, 2048
_LEAST_SLOTS, _LEAST_TOKENS = 8, 256
# Short answers in every slot, and some cache beside them.
_MOST_CELLS = 320 * MOST_SLOTS
# Of what the weights leave, batches take up to a quarter, or half with recurrent state. Cells take
# three quarters of the rest, which leaves some for other programs.
_BATCH_SHARE, _STATE_SHARE, _CELLS_SHARE = 1 / 4, 1 / 2, 3 / 4


class Choice(NamedTuple):
    cells: int
    slots: int
    spare_slots: int
    window: int
    batch_tokens: int
    half_copy: bool = False


class Needs(NamedTuple):
    weights_bytes: int
    half_copy_bytes: int
    cell_bytes: int
    recurrent: bool
    trained_window: int
    # The pool and the working memory.
    other_bytes: Callable[[Choice], int]


def choose(needs: Needs, gpu: Gpu, settings: RunnerSettings) -> Choice | None:
    """None if the model does not fit with a useful pool."""
    return _choose(needs, gpu, settings, settings.live_window) or _choose(needs, gpu, settings, 0)


def _choose(needs: Needs, gpu: Gpu, settings: RunnerSettings, live_window: int) -> Choice | None:
    room = gpu.free_bytes - gpu.headroom_bytes - needs.weights_bytes
    # Memory that ran out once was not as free as it seemed.
    room >>= sum(setback.on_gpu for setback in settings.setbacks)
    least = settings.kv_tokens or max(USEFUL_CELLS, settings.ctx or 0, live_window)
    least = round_up(least, CELL_BLOCK)
    most = least if settings.kv_tokens else max(least, _MOST_CELLS)

    def sized(cells: int, slots: int) -> Choice:
        window = min(settings.ctx or needs.trained_window or cells, cells)
        spare = max(4, slots // 8) if needs.recurrent else 0
        tokens = min(MOST_TOKENS, max(_LEAST_TOKENS, 8 * slots), cells)
        if settings.slots and needs.other_bytes(Choice(0, slots, 0, 1, MOST_TOKENS)) < room // 8:
            tokens = min(MOST_TOKENS, cells)
        return Choice(cells, slots, spare, window, max(tokens, slots + spare))

    def with_cells(slots: int, room: int) -> Choice:
        bound = sized(min(most, max(least, room // needs.cell_bytes)), slots)
        left = room - needs.other_bytes(bound._replace(cells=0))
        cells = int(_CELLS_SHARE * left) // needs.cell_bytes // CELL_BLOCK * CELL_BLOCK
        return sized(min(most, max(least, cells)), slots)

    def fits(choice: Choice, room: int) -> bool:
        share = _STATE_SHARE if needs.recurrent else _BATCH_SHARE
        fewest = settings.slots or choice.slots == _LEAST_SLOTS
        modest = fewest or needs.other_bytes(choice._replace(cells=0)) <= share * room
        return bool(modest) and needs.other_bytes(choice) <= room

    slots = settings.slots or min(MOST_SLOTS, most)
    while not fits(choice := with_cells(slots, room), room):
        if settings.slots or slots == _LEAST_SLOTS:
            return None
        slots = max(_LEAST_SLOTS, slots // 2)
    # Whoever bounds the pool wants the rest of the card for something else.
    if not needs.half_copy_bytes or settings.kv_tokens or settings.setbacks:
        return choice
    copied = with_cells(slots, spare := room - needs.half_copy_bytes)._replace(half_copy=True)
    return copied if fits(copied, spare) and copied.cells >= GPU_CELLS else choice
