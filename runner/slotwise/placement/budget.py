"""What a layout and a context's sizes cost each device, and whether they fit.

libllama puts the last layers on the GPUs, a contiguous range on each. A layer's KV cells live on
the same device as the layer.
"""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate, pairwise
from math import ceil
from typing import NamedTuple

from slotwise.placement.machine import HOST, HOST_HEADROOM_BYTES, Gpu, Machine
from slotwise.placement.sizing import ContextSizes, Layer, Measure, ModelShape
from slotwise_protocol.messages import DeviceMemory

# Layers by GPU, in the order in which tokens pass through them.
Split = dict[str, int]
_FILL_STEPS = 256


class Layout(NamedTuple):
    gpu_layers: int
    # The experts of the layers before this one stay on the CPU.
    first_gpu_experts: int = 0
    repack: bool = False


class Margin(NamedTuple):
    """How many times over cells and recurrent state must fit."""

    cells: float = 1
    state: float = 1


EXACT = Margin()


class Budget:
    def __init__(
        self, shape: ModelShape, machine: Machine, measure: Measure, shares: Sequence[float] = ()
    ) -> None:
        """`shares` fix the split, as --tensor-split does."""
        self.shape = shape
        self.machine = machine
        self.gpus = machine.largest_first
        self.measure = measure
        self._shares = {gpu.name: s for gpu, s in zip(machine.gpus, shares, strict=False) if s}
        self._unified = any(gpu.unified for gpu in machine.gpus)

    def fits_gpus(self, layout: Layout, sizes: ContextSizes, margin: Margin = EXACT) -> bool:
        if not layout.gpu_layers:
            return True
        costs = self.gpu_costs(layout, sizes, margin)
        # A dry run is slow, so it is made only for what has a chance.
        if not self._pack(costs, self._rooms(0)):
            return False
        return bool(self._pack(costs, self._rooms(self.measure(sizes, True).gpu_bytes)))

    def fits_host(self, layout: Layout, sizes: ContextSizes, margin: Margin = EXACT) -> bool:
        on_gpu = layout.gpu_layers > 0
        shared = on_gpu and self._unified
        layers = self.shape.layers[: None if shared else self._first_gpu_layer(layout)]
        pool_bytes = sum(_pool_bytes(layer, sizes) for layer in layers)
        room = self.machine.host_bytes
        # Mapped weights can be paged out, so they count only if some layer runs from host memory.
        if pool_bytes or not on_gpu:
            room -= self._host_weights_bytes(Layout(0) if shared else layout)
        if sum(_pool_bytes(layer, sizes, margin) for layer in layers) > room:
            return False
        compute = self.measure(sizes, on_gpu)
        compute_bytes = compute.host_bytes + (compute.gpu_bytes if shared else 0)
        return pool_bytes + compute_bytes + HOST_HEADROOM_BYTES <= room

    def gpu_costs(self, layout: Layout, sizes: ContextSizes, margin: Margin = EXACT) -> list[int]:
        return [
            self._gpu_weights_bytes(layout, index)
            + _pool_bytes(self.shape.layers[index], sizes, margin)
            for index in range(self._first_gpu_layer(layout), len(self.shape.layers))
        ]

    def split(self, layout: Layout, sizes: ContextSizes, among: Sequence[str] = ()) -> Split:
        """Uses the GPUs in `among`, or else as few as it can. All are filled to the same share."""
        if not layout.gpu_layers:
            return {}
        costs = self.gpu_costs(layout, sizes)
        if self._shares:
            return self._by_shares(len(costs))
        rooms = self._rooms(self.measure(sizes, True).gpu_bytes)
        among = among or list(self._pack(costs, rooms))
        if not among:
            # Nothing fits. This split is only for the numbers in the refusal.
            rooms = {gpu.name: max(1, self._free_bytes(gpu)) for gpu in self.gpus}
            among = list(rooms)

        def filled(steps: int) -> Split:
            return self._pack(costs, {name: rooms[name] * steps // _FILL_STEPS for name in among})

        # The smallest share of each room, in steps, that holds all the layers.
        return filled(bisect_left(range(1 << 60), True, key=lambda steps: bool(filled(steps))))

    def devices(self, layout: Layout, sizes: ContextSizes, split: Split) -> list[DeviceMemory]:
        """The GPUs in the order in which tokens pass through them, and then the host."""
        layers, compute = self.shape.layers, self.measure(sizes, bool(split))
        first = self._first_gpu_layer(layout)
        runs = pairwise(accumulate((split.get(gpu.name, 0) for gpu in self.gpus), initial=first))
        gpus = [
            DeviceMemory(
                gpu.name,
                gpu.description,
                self._free_bytes(gpu),
                end - start,
                sum(self._gpu_weights_bytes(layout, index) for index in range(start, end)),
                sum(_pool_bytes(layer, sizes) for layer in layers[start:end]),
                compute.gpu_bytes if end > start else 0,
                gpu.unified,
            )
            for gpu, (start, end) in zip(self.gpus, runs, strict=True)
        ]
        host = DeviceMemory(
            HOST,
            "",
            self.machine.host_bytes - sum(gpu.used_bytes for gpu in gpus if gpu.unified),
            first,
            self._host_weights_bytes(layout),
            sum(_pool_bytes(layer, sizes) for layer in layers[:first]),
            compute.host_bytes,
        )
        return [*gpus, host]

    def _pack(self, costs: list[int], rooms: dict[str, int]) -> Split:
        """Fills each GPU in turn, or follows --tensor-split. Empty if the layers do not fit."""
        if self._shares:
            split = self._by_shares(len(costs))
            runs = zip(split, pairwise(accumulate(split.values(), initial=0)), strict=True)
            return split if all(sum(costs[a:b]) <= rooms[name] for name, (a, b) in runs) else {}
        split, placed = {}, 0
        for name, room in rooms.items():
            if count := sum(total <= room for total in accumulate(costs[placed:])):
                split[name] = count
                placed += count
        return split if placed == len(costs) else {}

    def _by_shares(self, layers: int) -> Split:
        names = [gpu.name for gpu in self.gpus if gpu.name in self._shares]
        sums = list(accumulate((self._shares[name] for name in names), initial=0.0))
        runs = pairwise(ceil(layers * (part / sums[-1]) - 1e-9) for part in sums)
        return {name: b - a for name, (a, b) in zip(names, runs, strict=True) if b > a}

    def _rooms(self, compute_bytes: int) -> dict[str, int]:
        return {g.name: self._free_bytes(g) - g.headroom_bytes - compute_bytes for g in self.gpus}

    def _free_bytes(self, gpu: Gpu) -> int:
        return min(gpu.free_bytes, self.machine.host_bytes) if gpu.unified else gpu.free_bytes

    def _first_gpu_layer(self, layout: Layout) -> int:
        return len(self.shape.layers) - layout.gpu_layers

    def _gpu_weights_bytes(self, layout: Layout, index: int) -> int:
        layer = self.shape.layers[index]
        return layer.weights_bytes - (layer.expert_bytes if index < layout.first_gpu_experts else 0)

    def _host_weights_bytes(self, layout: Layout) -> int:
        shape, first = self.shape, self._first_gpu_layer(layout)
        return (
            shape.input_bytes
            + sum(layer.weights_bytes for layer in shape.layers[:first])
            + sum(layer.expert_bytes for layer in shape.layers[first : layout.first_gpu_experts])
            - (0 if layout.gpu_layers else shape.tied_bytes)
            + ((shape.repack_bytes or 0) if layout.repack else 0)
        )


def _pool_bytes(layer: Layer, sizes: ContextSizes, margin: Margin = EXACT) -> int:
    cells_bytes, state_bytes = layer.cell_bytes * sizes.cells, layer.slot_bytes * sizes.slots
    return ceil(cells_bytes * margin.cells + state_bytes * margin.state)
