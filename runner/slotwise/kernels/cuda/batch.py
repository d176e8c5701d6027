"""A batch as the kernels read it: one array of whole numbers, which goes over in one copy."""

from collections import deque
from collections.abc import Callable, Collection, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import triton.language as tl

from slotwise.engine.core.step import Run
from slotwise.kernels.cuda.attention import ITEM, PIECES, PROMPTS, STREAMS, Heads
from slotwise.kernels.cuda.device import ALIGNMENT, Array, Device, Launch, jit
from slotwise.kernels.cuda.pool import CellTable, Numbers
from slotwise.kernels.cuda.tiling import Runs, Tiling, spread
from slotwise.placement.sizing import round_up

# These have a number for each token, or for each output.
FIELDS = "tokens", "positions", "cells", "slots", "outputs", "order", "first_pieces"
PASSES = PIECES, PROMPTS, STREAMS
# The host fills one batch while the device may not yet have fetched the one before.
_IN_FLIGHT = 3
_SEATED = 128


class BatchLayout:
    """Where each list lies. A list's first number is its length, where a kernel needs that."""

    def __init__(self, tokens: int, heads: Collection[Heads]) -> None:
        self.most_pieces = 2 * tokens
        self.heads = sorted(heads)
        sizes: dict[object, int] = {"token count": 1, "output count": 1, "runs": 4 * tokens}
        sizes |= dict.fromkeys(FIELDS, tokens)
        for each in self.heads:
            for which, most in zip(PASSES, (self.most_pieces, tokens, tokens), strict=True):
                sizes[each, which, "count"], sizes[each, which] = 1, len(ITEM) * most
        starts = [0, *accumulate(round_up(size, ALIGNMENT // 4) for size in sizes.values())]
        self.size = starts[-1]
        self.spans = {
            name: slice(start, start + size)
            for (name, size), start in zip(sizes.items(), starts, strict=False)
        }


class Sent(NamedTuple):
    tokens: int
    # The slot of each output.
    slots: Numbers


class BatchWriter:
    def __init__(self, device: Device, layout: BatchLayout, target: Array) -> None:
        self._device, self._layout, self._target = device, layout, target
        self._staging: deque[tuple[Numbers, Callable[[], None]]] = deque(
            (device.pinned(np.int32, layout.size), device.mark()) for _ in range(_IN_FLIGHT)
        )

    def send(self, batch: Sequence[Run], table: CellTable) -> Sent:
        """Also gives the tokens their cells."""
        words, fetched = self._staging.popleft()
        fetched()

        def put(name: object, numbers: Numbers | int) -> None:
            words[self._layout.spans[name]][: np.size(numbers)] = np.ravel(numbers)

        *places, tokens, output_counts = zip(*batch, strict=True)
        slot, position, count = np.array([*places, list(map(len, tokens))], np.int32)
        runs = Runs(np.cumsum(count, dtype=np.int32) - count, count, slot, position)
        assert (table.lengths[slot] == position).all(), "a run must go on from its slot's end"
        run, offset = spread(count)
        slots, positions = slot[run], position[run] + offset
        outputs = np.flatnonzero(offset >= (count - np.array(output_counts))[run]).astype(np.int32)
        put("token count", len(run))
        put("output count", len(outputs))
        put("tokens", np.frombuffer(b"".join(tokens), np.int32))
        put("positions", positions)
        put("slots", slots)
        put("cells", table.extend(slots, positions))
        put("outputs", outputs)
        words[self._layout.spans["runs"]] = 0
        put("runs", np.stack(runs, 1))
        tiling = Tiling(runs, table, self._layout.most_pieces)
        put("order", tiling.order)
        words[self._layout.spans["first_pieces"]][tiling.order] = tiling.first_pieces
        for heads in self._layout.heads:
            for which in PASSES:
                items = tiling.items(heads, which)
                put((heads, which, "count"), len(items))
                put((heads, which), items)
        self._device.write(self._target, words)
        self._staging.append((words, self._device.mark()))
        return Sent(len(run), slots[outputs])


def seating(lists: dict[object, Array], last_tokens: Array, table: Array, size: int) -> Launch:
    arrays = (lists[name] for name in ("token count", "tokens", "slots", "positions", "cells"))
    arguments = *arrays, last_tokens, table, table.shape[1], _SEATED
    return Launch(seat, (-(-size // _SEATED),), arguments)


@jit
def seat(
    count: tl.tensor,
    tokens: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    cells: tl.tensor,
    last_tokens: tl.tensor,
    table: tl.tensor,
    table_width: tl.tensor,
    TOKENS: tl.constexpr,
) -> None:
    """Notes each token's cell in the table, and puts in the tokens that the host has not read."""
    row = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)
    live = row < tl.load(count)
    slot = tl.load(slots + row, live, 0)
    place = slot.to(tl.int64) * table_width + tl.load(positions + row, live, 0)
    tl.store(table + place, tl.load(cells + row, live), live)
    pending = tl.load(tokens + row, live, 0) < 0
    tl.store(tokens + row, tl.load(last_tokens + slot, pending), pending)
