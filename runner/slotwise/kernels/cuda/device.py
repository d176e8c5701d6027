"""What the kernels need of a device. `driver.Gpu` is one, and `interpreter.Interpreter` another.

Work is described as a list of `Launch`, which a device compiles, runs, captures or times. All work
and all copies go into one queue, and happen in the order in which they were asked for.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import triton
from numpy.typing import DTypeLike, NDArray

Kernel = Any
# `triton.jit`, under a name that mypy accepts as typed.
jit: Callable[[Callable[..., Any]], Kernel] = triton.jit
# Addresses are multiples of this, so that loads can be as wide as the card allows.
ALIGNMENT = 256


class DeviceFault(Exception):
    """The device refused a call, or a kernel did what it must not."""


@dataclass(frozen=True, slots=True)
class Array:
    """Contiguous numbers in a device's memory. A kernel gets a pointer to the first."""

    address: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]

    @property
    def size_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __getitem__(self, index: int | slice) -> "Array":
        """Along the first dimension."""
        length, *inner = self.shape
        row_bytes = math.prod(inner) * self.dtype.itemsize
        found = range(length)[index]
        if isinstance(found, int):
            return Array(self.address + found * row_bytes, self.dtype, tuple(inner))
        return Array(self.address + found.start * row_bytes, self.dtype, (len(found), *inner))

    def view(self, dtype: DTypeLike, *shape: int) -> "Array":
        """The start of the same memory, read in another way."""
        found = Array(self.address, np.dtype(dtype), shape)
        assert found.size_bytes <= self.size_bytes
        return found


@dataclass(frozen=True, slots=True)
class Blocks:
    """An F16 matrix that sm_90's copy engine reads in blocks. Past its edges are zeros."""

    array: Array
    rows: int
    columns: int


class Launch(NamedTuple):
    """One call of a kernel. Its arguments are arrays, numbers, and None for an absent array."""

    kernel: Kernel
    grid: tuple[int, ...]
    arguments: tuple[Any, ...]
    warps: int = 4
    stages: int = 3
    # The most for each thread. Fewer let more programs run at once.
    registers: int | None = None


class Variant(NamedTuple):
    """All of a launch that its compiled code depends on."""

    kernel: Kernel
    # Triton's name for the type of each argument that is not a constant.
    types: tuple[tuple[str, str], ...]
    constants: tuple[tuple[str, Any], ...]
    # The arguments that divide by 16. Without this, loads are neither vectorized nor pipelined.
    aligned: tuple[str, ...]
    warps: int
    stages: int
    registers: int | None


class Device(Protocol):
    # With its architecture, so it tells apart all devices that may time or round differently.
    name: str
    # Such as 90 for sm_90, and 0 under the interpreter.
    capability: int
    # The bytes that `allocate` has given and `free` has not taken back.
    allocated_bytes: int

    def allocate(self, dtype: DTypeLike, *shape: int) -> Array:
        """Zeros. It raises MemoryError if there is no room."""

    def free(self, array: Array) -> None: ...

    def pinned(self, dtype: DTypeLike, *shape: int) -> NDArray[Any]:
        """Host memory that `write` and `read` copy without waiting. With any other, they wait."""

    def write(self, target: Array, source: NDArray[Any]) -> None:
        """Copies contiguous `source` to the start of `target`."""

    def read(self, target: NDArray[Any], source: Array) -> None:
        """Fills contiguous `target` from the start of `source`."""

    def copy(self, target: Array, source: Array) -> None: ...

    def compile(self, launches: Iterable[Launch]) -> None:
        """Gets these ready on all the cores. `run` would compile them too, one by one."""

    def fits(self, launch: Launch) -> bool:
        """Whether the device has the shared memory for it."""

    def run(self, launches: Iterable[Launch]) -> None: ...

    def capture(self, launches: Sequence[Launch]) -> Callable[[], None]:
        """A function that does what `run` would, at almost no cost to the host."""

    def mark(self) -> Callable[[], None]:
        """A function that waits for all that is in the queue now. It may be called once."""

    def timed(self, work: Callable[[], None]) -> Callable[[], float]:
        """Calls `work`. The result, called once, waits for what that queued and gives its time."""

    def seconds(self, launches: Sequence[Launch]) -> float:
        """The least time of a few runs."""


def type_name(dtype: np.dtype[Any]) -> str:
    """Triton's."""
    return {"f": "fp", "i": "i", "u": "u"}[dtype.kind] + str(8 * dtype.itemsize)


def upload(device: Device, values: NDArray[Any]) -> Array:
    array = device.allocate(values.dtype, *values.shape)
    device.write(array, np.ascontiguousarray(values))
    return array


def download(device: Device, array: Array) -> NDArray[Any]:
    values = np.empty(array.shape, array.dtype)
    device.read(values, array)
    return values
