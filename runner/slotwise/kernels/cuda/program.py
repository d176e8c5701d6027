"""A model as a list of steps. It is made with no device, so a plan can count its memory."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from slotwise.kernels.cuda.attention import Heads, Work
from slotwise.kernels.cuda.device import Array, Device, Launch
from slotwise.kernels.cuda.experts import Routing
from slotwise.kernels.cuda.matrices import Layout, Matrix
from slotwise.kernels.cuda.memory import Buffer, Constant, Memory
from slotwise.kernels.cuda.products import Product


class Weight(NamedTuple):
    """The tensors of the model's file that make one matrix."""

    names: tuple[str, ...]
    layout: Layout


@dataclass(frozen=True)
class Stage:
    """What steps need to become launches, for batches of up to `size` tokens or outputs."""

    device: Device
    size: int
    # The true number, on the device.
    count: Array
    arrays: dict[Memory, Array]
    matrices: dict[Weight, Matrix]
    work: dict[Heads, Work]
    # For recurrent layers: each run's first row, count, slot and position.
    runs: Array
    # What `experts.route` gave, by the buffer that it wrote.
    routings: dict[Buffer, Routing]

    def __getitem__(self, memory: Memory) -> Array:
        by_row = isinstance(memory, Buffer) and memory.unit in ("token", "output")
        return self.arrays[memory][: self.size] if by_row else self.arrays[memory]


class Step(NamedTuple):
    # All that it reads or writes.
    memory: Sequence[Memory]
    launches: Callable[[Stage], Iterable[Launch | Product]]


@dataclass(frozen=True)
class Program:
    # Every token goes through the body, to `hidden`. Outputs go on through the head, to `logits`.
    body: list[Step]
    hidden: Buffer
    head: list[Step]
    logits: Buffer
    # By whether they are multiplied by, and not only looked up in.
    weights: dict[Weight, bool]
    heads: set[Heads]

    def uses(self) -> list[list[Buffer]]:
        """The buffers of each step, and last those that are read after the steps."""
        steps = [step.memory for step in (*self.body, *self.head)] + [[self.hidden, self.logits]]
        return [[each for each in memory if isinstance(each, Buffer)] for memory in steps]

    def buffers(self, unit: str) -> list[Buffer]:
        return list(dict.fromkeys(b for step in self.uses() for b in step if b.unit == unit))

    def constants(self) -> list[Constant]:
        memory = (each for step in (*self.body, *self.head) for each in step.memory)
        return list(dict.fromkeys(each for each in memory if isinstance(each, Constant)))
