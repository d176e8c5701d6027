"""Finds the best allocation that fits: first the layout and micro-batch, then slots, then cells.

Each is the best that the ones before it allow, so more memory never gives a worse plan.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import NamedTuple

from slotwise.placement.budget import EXACT, Budget, Layout, Margin, Split
from slotwise.placement.sizing import (
    BATCH_SIZES,
    CELL_BLOCK,
    CPU_CELLS,
    GPU_CELLS,
    MAX_SLOTS,
    ContextSizes,
    round_up,
)
from slotwise.settings import Settings
from slotwise_protocol.errors import ErrorCode, SlotwiseError

# A GPU gives up layers until it has room for this much.
USEFUL_CELLS, USEFUL_RECURRENT_SLOTS = 8192, 8
# Metal's scratch memory grows with slots times cells. Where all slots would take more than
# _DEAR_SLOTS_BYTES, they are given up before layers are, and each is worth having only with cells.
USEFUL_DEAR_SLOTS, _CELLS_A_DEAR_SLOT, _DEAR_SLOTS_BYTES = 16, 256, 512 << 20
# Of what the weights leave on the host, state takes up to a quarter and the whole pool half.
_HOST_SLOTS, _HOST_CELLS = Margin(state=4), Margin(cells=2, state=2)
# A GPU keeps some room for embeddings and for other programs.
_GPU_SLOTS, _GPU_CELLS = Margin(state=2), Margin(cells=4 / 3)
_AMPLE = Margin(cells=2, state=4)


class Allocation(NamedTuple):
    layout: Layout
    sizes: ContextSizes
    split: Split


class PlanSearch:
    def __init__(self, budget: Budget, settings: Settings) -> None:
        self.budget = budget
        self.settings = settings
        self.least_cells = round_up(settings.kv_tokens or settings.ctx or 1, CELL_BLOCK)
        self.least_slots = min(MAX_SLOTS, (settings.slots or 1) + budget.shape.spare_slots)
        self.recurrent = any(layer.slot_bytes for layer in budget.shape.layers)

    def best(self) -> Allocation:
        # Try the largest first: where memory is ample, that takes a single dry run.
        budget, layout = self.budget, self.layouts()[0]
        most = _clamped(self._most(layout, self._least(BATCH_SIZES[0])))
        if budget.fits_gpus(layout, most, _AMPLE) and budget.fits_host(layout, most, _AMPLE):
            return Allocation(layout, most, budget.split(layout, most))
        for layout, least, useful in self._candidates():
            if self._fits(layout, least, useful):
                sizes = self._grown(layout, least, useful)
                return Allocation(layout, sizes, budget.split(layout, sizes))
        raise self._refusal(layout, least)

    def layouts(self) -> list[Layout]:
        """From the fastest to the slowest. Each takes less of the GPUs than the one before."""
        layers = self.budget.shape.layers
        asked = self.settings.gpu_layers if self.budget.gpus else 0
        most = len(layers) if asked is None or asked < 0 else min(asked, len(layers))
        # Experts leave the GPUs first: a token reads few of them, but all the other weights.
        routed = [i for i in range(len(layers) - most, len(layers)) if layers[i].expert_bytes]
        starts = [0, *(index + 1 for index in routed)]
        layouts = [Layout(most, start) for start in starts] if most else []
        if asked is None:
            layouts += [Layout(count, starts[-1]) for count in range(most - 1, 0, -1)]
        if not asked and self.budget.shape.repack_bytes is not None:
            layouts.append(Layout(0, repack=True))
        return layouts if asked else [*layouts, Layout(0)]

    def flags(self) -> str:
        """The flags that constrain the plan, as a user would type them."""
        settings = self.settings
        values = {
            "--kv-tokens": settings.kv_tokens,
            "--ctx": None if settings.kv_tokens else settings.ctx,
            "--slots": settings.slots,
            "--gpu-layers": settings.gpu_layers if self.budget.gpus else None,
            "--tensor-split": ",".join(f"{share:g}" for share in settings.tensor_split),
        }
        return ", ".join(f"{flag} {value}" for flag, value in values.items() if value)

    @cached_property
    def slots_are_dear(self) -> bool:
        if self.settings.slots or not self.layouts()[0].gpu_layers:
            return False
        least = self._least(BATCH_SIZES[0])
        few, many = (
            self.budget.measure(_clamped(self._raised(least, USEFUL_CELLS, slots)), True).gpu_bytes
            for slots in (USEFUL_DEAR_SLOTS, MAX_SLOTS)
        )
        return many - few > _DEAR_SLOTS_BYTES

    def _candidates(self) -> Iterator[tuple[Layout, ContextSizes, ContextSizes]]:
        """Layouts, each with the least sizes that the flags allow and with sizes worth having."""
        layouts = self.layouts()
        wide, narrow, *_ = BATCH_SIZES
        pairs = [(layout, wide) for layout in layouts]
        if layouts[0].gpu_layers:
            # A narrower batch costs less than the first weights on the CPU do.
            pairs.insert(1, (layouts[0], narrow))
        pairs += [(layouts[-1], batch_tokens) for batch_tokens in BATCH_SIZES[1:]]
        for layout, batch_tokens in pairs:
            yield layout, self._least(batch_tokens), self._useful(batch_tokens)
        for least in map(self._least, BATCH_SIZES):
            yield layouts[-1], least, least

    def _least(self, batch_tokens: int) -> ContextSizes:
        # A decode step carries a token for every slot.
        batch_tokens = max(batch_tokens, round_up(self.least_slots, BATCH_SIZES[-1]))
        threads = self.budget.machine.threads
        return ContextSizes(self.least_cells, self.least_slots, batch_tokens, threads)

    def _useful(self, batch_tokens: int) -> ContextSizes:
        slots = MAX_SLOTS
        if self.recurrent or self.slots_are_dear:
            running = USEFUL_RECURRENT_SLOTS if self.recurrent else USEFUL_DEAR_SLOTS
            slots = running + self.budget.shape.spare_slots
        return self._raised(self._least(batch_tokens), USEFUL_CELLS, slots)

    def _most(self, layout: Layout, least: ContextSizes) -> ContextSizes:
        cells = GPU_CELLS if layout.gpu_layers == len(self.budget.shape.layers) else CPU_CELLS
        return self._raised(least, cells, MAX_SLOTS)

    def _raised(self, least: ContextSizes, cells: int, slots: int) -> ContextSizes:
        return least._replace(
            cells=least.cells if self.settings.kv_tokens else max(cells, least.cells),
            slots=least.slots if self.settings.slots else min(slots, least.batch_tokens),
        )

    def _fits(self, layout: Layout, least: ContextSizes, useful: ContextSizes) -> bool:
        if not self.budget.fits_gpus(layout, _clamped(useful)):
            return False
        if layout.repack:
            # Repacked weights are a copy, which cannot be paged out.
            return self.budget.fits_host(layout, _clamped(useful))
        # Mapped weights can be paged out, so the smallest pool is always worth a try.
        smallest = least.cells == CELL_BLOCK and (self.settings.slots or 1) == 1
        return smallest or self.budget.fits_host(layout, _clamped(least))

    def _grown(self, layout: Layout, least: ContextSizes, useful: ContextSizes) -> ContextSizes:
        """The most slots that fit, and then the most cells."""
        fits_gpus, fits_host = self.budget.fits_gpus, self.budget.fits_host

        def slots_fit(slots: int) -> bool:
            margin = _GPU_SLOTS if slots > useful.slots else EXACT
            on_gpus, on_host = (_clamped(each._replace(slots=slots)) for each in (useful, least))
            if self.slots_are_dear and layout.gpu_layers:
                cells = min(most.cells, round_up(slots * _CELLS_A_DEAR_SLOT, CELL_BLOCK))
                on_gpus, on_host = (self._raised(each, cells, slots) for each in (on_gpus, on_host))
            return fits_gpus(layout, on_gpus, margin) and fits_host(layout, on_host, _HOST_SLOTS)

        def cells_fit(cells: int) -> bool:
            margin = _GPU_CELLS if cells > useful.cells else EXACT
            sizes = _clamped(least._replace(cells=cells, slots=slots))
            return fits_gpus(layout, sizes, margin) and fits_host(layout, sizes, _HOST_CELLS)

        most = self._most(layout, least)
        slots = _largest(range(least.slots, most.slots + 1), slots_fit)
        cells = _largest(range(least.cells, most.cells + 1, CELL_BLOCK), cells_fit)
        return _clamped(least._replace(cells=cells, slots=slots))

    def _refusal(self, layout: Layout, sizes: ContextSizes) -> SlotwiseError:
        needs = [
            f"{device.name} needs {_mib(device.used_bytes)} MiB (weights "
            f"{_mib(device.weights_bytes)}, pool {_mib(device.pool_bytes)}, compute "
            f"{_mib(device.compute_bytes)}) and has {_mib(max(0, device.free_bytes))} MiB free"
            for device in self.budget.devices(layout, sizes, self.budget.split(layout, sizes))
        ]
        return SlotwiseError(
            ErrorCode.LOAD_FAILED,
            f"{self.flags()} cannot fit with headroom: {'; '.join(needs)}. "
            "Ask for less, or leave it to slotwise",
        )


def _largest(values: range, fits: Callable[[int], bool]) -> int:
    """The first value if none fits. The last is tried first, which mostly saves the search."""
    if len(values) == 1 or fits(values[-1]):
        return values[-1]
    return values[bisect_left(values[1:-1], True, key=lambda value: not fits(value))]


def _clamped(sizes: ContextSizes) -> ContextSizes:
    return sizes._replace(batch_tokens=min(sizes.batch_tokens, sizes.cells))


def _mib(size_bytes: int) -> str:
    return f"{size_bytes / 2**20:,.0f}"
