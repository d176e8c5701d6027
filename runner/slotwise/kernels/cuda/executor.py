"""A program on a device: its weights, its pool, and a captured graph for each size of batch."""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from slotwise.engine.core.step import Fork, Operation, Run
from slotwise.kernels.cuda.attention import Work
from slotwise.kernels.cuda.batch import FIELDS, PASSES, BatchLayout, BatchWriter, Sent, seating
from slotwise.kernels.cuda.device import ALIGNMENT, Array, Device, Launch
from slotwise.kernels.cuda.matrices import Matrix, add_half_copy, load_matrix
from slotwise.kernels.cuda.memory import Field, Memory, lay_out
from slotwise.kernels.cuda.pool import CellTable
from slotwise.kernels.cuda.products import Product
from slotwise.kernels.cuda.program import Program, Stage, Step, Weight
from slotwise.kernels.cuda.tiles import Tiles
from slotwise.placement.sizing import round_up

# A batch runs the graph of the next size up, whose spare programs end at once.
SIZES = (1, 16, 32, 64, 128, 192, 256, 384, 512, 640, 768, 896, 1024, 1280, 1536, 1792, 2048)


class Sizes(NamedTuple):
    cells: int
    slots: int
    window: int
    tokens: int
    outputs: int


class Tensors(Protocol):
    """A model's, by name."""

    def raw(self, name: str) -> NDArray[np.uint8]:
        """Experts, rows, and the bytes of a row."""

    def floats(self, name: str) -> NDArray[np.float32]: ...


class _Allocation(NamedTuple):
    dtype: type[np.generic]
    shape: tuple[int, ...]

    @property
    def size_bytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize


def weights_bytes(program: Program, half_copy: bool) -> int:
    copied = [weight for weight, multiplied in program.weights.items() if multiplied and half_copy]
    matrices = sum(weight.layout.size_bytes for weight in program.weights)
    return matrices + sum(weight.layout.half_bytes for weight in copied) + _constants_bytes(program)


def pool_bytes(program: Program, cells: int, slots: int) -> int:
    counts = ("cell", cells), ("slot", slots)
    return sum(count * each.row_bytes for unit, count in counts for each in program.buffers(unit))


def compute_bytes(program: Program, sizes: Sizes) -> int:
    return sum(each.size_bytes for each in _working_memory(program, sizes).values())


class Executor:
    def __init__(
        self, device: Device, program: Program, tensors: Tensors, sizes: Sizes, half_copy: bool
    ) -> None:
        self.device, self._program, self.sizes = device, program, sizes
        self.table = CellTable(sizes.cells, sizes.slots, sizes.window)
        self._matrices = {weight: _load(device, weight, tensors) for weight in program.weights}
        for weight, multiplied in program.weights.items():
            if half_copy and multiplied and weight.layout.half_bytes:
                add_half_copy(device, self._matrices[weight])
        self._working = working = {
            name: device.allocate(dtype, *shape)
            for name, (dtype, shape) in _working_memory(program, sizes).items()
        }
        layout = BatchLayout(sizes.tokens, program.heads)
        self._lists = {name: working["batch"][span] for name, span in layout.spans.items()}
        self._writer = BatchWriter(device, layout, working["batch"])
        self._arrays = self._place(tensors)
        self._states = [self._arrays[buffer] for buffer in program.buffers("slot")]
        self.last_tokens = working["last tokens"]
        self.hidden = self._arrays[program.hidden]
        vocabulary = math.prod(program.logits.shape)
        self.logits = self._arrays[program.logits].view(np.float32, sizes.outputs, vocabulary)
        self.captured_sizes = _sizes_to(sizes.tokens)
        self._bodies: dict[int, Callable[[], None]] = {}
        self._heads: dict[int, Callable[[], None]] = {}

    def prepare(self, others: Iterable[Launch] = ()) -> None:
        """Compiles, chooses tiles and captures. `others` are only compiled, alongside."""
        device, sizes = self.device, self.sizes
        bodies = {size: self.body(size) for size in self.captured_sizes}
        heads = {size: self.head(size) for size in _sizes_to(sizes.outputs)}
        work = list(chain(*bodies.values(), *heads.values()))
        device.compile([*others, *(each for each in work if isinstance(each, Launch))])
        self.tiles = Tiles(device)
        self.tiles.choose([each for each in work if isinstance(each, Product)])
        self._bodies = {size: device.capture(self.resolve(found)) for size, found in bodies.items()}
        self._heads = {size: device.capture(self.resolve(found)) for size, found in heads.items()}

    def body(self, size: int) -> list[Launch | Product]:
        first = seating(self._lists, self.last_tokens, self._working["table"], size)
        return [first, *self._stage(self._program.body, "token count", size)]

    def head(self, size: int) -> list[Launch | Product]:
        return self._stage(self._program.head, "output count", size)

    def resolve(self, work: Iterable[Launch | Product]) -> list[Launch]:
        """Gives products their tiles, and other launches as many stages as the card can hold."""
        found = []
        for each in work:
            if isinstance(each, Product):
                found += self.tiles.launches(each)
                continue
            while each.stages > 1 and not self.device.fits(each):
                each = each._replace(stages=each.stages - 1)
            found.append(each)
        return found

    def apply(self, operations: Iterable[Operation]) -> None:
        """A recurrent state needs no clearing, as a run at position 0 does not read it."""
        for operation in operations:
            if isinstance(operation, Fork):
                source, target, length = operation
                self.table.fork(source, target, length)
                table = self._working["table"]
                self.device.copy(table[target], table[source][:length])
                for state in self._states:
                    self.device.copy(state[target], state[source])
            else:
                self.table.trim(*operation)

    def send(self, runs: Sequence[Run]) -> Sent:
        return self._writer.send(runs, self.table)

    def forward(self, sent: Sent) -> None:
        """Queues the batch that was last sent. It overwrites `hidden` and `logits`."""
        for graphs, count in (self._bodies, sent.tokens), (self._heads, len(sent.slots)):
            if count:
                sizes = list(graphs)
                graphs[sizes[bisect_left(sizes, count)]]()

    def _place(self, tensors: Tensors) -> dict[Memory, Array]:
        program, sizes, device = self._program, self.sizes, self.device
        arrays: dict[Memory, Array] = {Field(name): self._lists[name] for name in FIELDS}
        for unit, rows in ("cell", sizes.cells), ("slot", sizes.slots):
            for buffer in program.buffers(unit):
                arrays[buffer] = device.allocate(buffer.dtype, rows, *buffer.shape)
        counts = {"token": sizes.tokens, "output": sizes.outputs}
        for buffer, offset in _arena(program, sizes)[0].items():
            shape = counts[buffer.unit], *buffer.shape
            arrays[buffer] = self._working["arena"][offset:].view(buffer.dtype, *shape)
        free = device.allocate(np.uint8, _constants_bytes(program))
        for constant in program.constants():
            arrays[constant] = free.view(np.float32, constant.size)
            device.write(arrays[constant], np.ascontiguousarray(constant.make(tensors.floats), "f"))
            free = free[round_up(4 * constant.size, ALIGNMENT) :]
        return arrays

    def _stage(self, steps: list[Step], count: str, size: int) -> list[Launch | Product]:
        lists, working = self._lists, self._working
        work = {
            heads: Work(
                tuple(lists[heads, which, "count"] for which in PASSES),
                tuple(lists[heads, which] for which in PASSES),
                *(lists[name] for name in ("order", "positions", "first_pieces")),
                *(working[name] for name in ("table", "piece values", "piece sums")),
            )
            for heads in self._program.heads
        }
        runs = lists["runs"].view(np.int32, min(size, self.sizes.slots), 4)
        stage = Stage(self.device, size, lists[count], self._arrays, self._matrices, work, runs, {})
        return [launch for step in steps for launch in step.launches(stage)]


def _working_memory(program: Program, sizes: Sizes) -> dict[str, _Allocation]:
    layout = BatchLayout(sizes.tokens, program.heads)
    heads = max((each.queries for each in program.heads), default=0)
    width = max((each.queries * each.width for each in program.heads), default=0)
    return {
        "batch": _Allocation(np.int32, (layout.size,)),
        "table": _Allocation(np.int32, (sizes.slots, sizes.window)),
        "last tokens": _Allocation(np.int32, (sizes.slots,)),
        "piece values": _Allocation(np.float32, (layout.most_pieces, width)),
        "piece sums": _Allocation(np.float32, (layout.most_pieces, heads, 2)),
        "arena": _Allocation(np.uint8, (_arena(program, sizes)[1],)),
    }


def _arena(program: Program, sizes: Sizes) -> tuple[dict[Any, int], int]:
    return lay_out(program.uses(), {"token": sizes.tokens, "output": sizes.outputs})


def _constants_bytes(program: Program) -> int:
    return sum(round_up(4 * constant.size, ALIGNMENT) for constant in program.constants())


def _sizes_to(most: int) -> list[int]:
    return [*(size for size in SIZES if size < most), most]


def _load(device: Device, weight: Weight, tensors: Tensors) -> Matrix:
    parts = [tensors.raw(name) for name in weight.names]
    if number_bytes := {"F32": 4, "F16": 2, "BF16": 2}.get(weight.layout.format):
        # An adapter's rank may be less than a product's least width.
        row_bytes = weight.layout.columns * number_bytes
        if missing := row_bytes - parts[0].shape[2]:
            parts = [np.pad(part, [(0, 0), (0, 0), (0, missing)]) for part in parts]
    return load_matrix(device, weight.layout, parts)
