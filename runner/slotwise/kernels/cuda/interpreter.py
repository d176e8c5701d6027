"""A `Device` on Triton's interpreter, which runs the kernels in numpy, for tests.

Its sums depend on a tile's shape, so it shows that a kernel is right, but not that it is exact.
"""

import ctypes
import math
import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np
import triton.language as tl
from numpy.typing import DTypeLike, NDArray
from triton.runtime.interpreter import TensorHandle

from slotwise.kernels.cuda.compiler import parameters
from slotwise.kernels.cuda.device import ALIGNMENT, Array, DeviceFault, Launch, type_name

# On both sides of every array. As a float it is NaN, so a read outside an array shows too.
_GUARD, _GUARD_BYTES = 0xFF, 1 << 12


class Interpreter:
    name = "Triton's interpreter"
    capability = 0

    def __init__(self) -> None:
        self.allocated_bytes = 0
        self._memory: dict[int, NDArray[np.uint8]] = {}

    def allocate(self, dtype: DTypeLike, *shape: int) -> Array:
        size_bytes = math.prod(shape) * np.dtype(dtype).itemsize
        spare = np.zeros(size_bytes + 2 * _GUARD_BYTES + ALIGNMENT, np.uint8)
        memory = spare[-spare.ctypes.data % ALIGNMENT :][: size_bytes + 2 * _GUARD_BYTES]
        memory[:_GUARD_BYTES] = memory[-_GUARD_BYTES:] = _GUARD
        address = memory.ctypes.data + _GUARD_BYTES
        self._memory[address] = memory
        self.allocated_bytes += size_bytes
        return Array(address, np.dtype(dtype), shape)

    def free(self, array: Array) -> None:
        self._check_guards()
        del self._memory[array.address]
        self.allocated_bytes -= array.size_bytes

    def pinned(self, dtype: DTypeLike, *shape: int) -> NDArray[Any]:
        return np.zeros(shape, dtype)

    def write(self, target: Array, source: NDArray[Any]) -> None:
        assert source.flags.c_contiguous and source.nbytes <= target.size_bytes
        ctypes.memmove(target.address, source.ctypes.data, source.nbytes)

    def read(self, target: NDArray[Any], source: Array) -> None:
        assert target.flags.c_contiguous and target.nbytes <= source.size_bytes
        self._check_guards()
        ctypes.memmove(target.ctypes.data, source.address, target.nbytes)

    def copy(self, target: Array, source: Array) -> None:
        assert source.size_bytes <= target.size_bytes
        ctypes.memmove(target.address, source.address, source.size_bytes)

    def compile(self, launches: Iterable[Launch]) -> None:
        pass

    def fits(self, launch: Launch) -> bool:
        return True

    @np.errstate(all="ignore")
    def run(self, launches: Iterable[Launch]) -> None:
        for kernel, grid, arguments, *_ in launches:
            pairs = zip(parameters(kernel).values(), arguments, strict=True)
            kernel[grid](*(value if constant else _tensor(value) for constant, value in pairs))

    def capture(self, launches: Sequence[Launch]) -> Callable[[], None]:
        return partial(self.run, launches)

    def mark(self) -> Callable[[], None]:
        return self._check_guards

    def timed(self, work: Callable[[], None]) -> Callable[[], float]:
        began = time.perf_counter()
        work()
        took_s = time.perf_counter() - began
        return lambda: took_s

    def seconds(self, launches: Sequence[Launch]) -> float:
        """The interpreter's time goes by the number of programs."""
        return float(sum(math.prod(launch.grid) for launch in launches))

    def _check_guards(self) -> None:
        for memory in self._memory.values():
            if memory[:_GUARD_BYTES].min() < _GUARD or memory[-_GUARD_BYTES:].min() < _GUARD:
                raise DeviceFault("a kernel wrote outside an array")


def _tensor(value: object) -> Any:
    """The interpreter would take any other array for one of torch's."""
    if isinstance(value, Array):
        kind = tl.str_to_ty("*" + type_name(value.dtype), None)
        return tl.tensor(TensorHandle(np.array([value.address], np.uint64), kind), kind)
    if isinstance(value, float):
        return tl.tensor(TensorHandle(np.array([value], np.float32), tl.float32), tl.float32)
    return value
