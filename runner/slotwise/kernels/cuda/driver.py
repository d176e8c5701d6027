"""A `Device` on CUDA's driver. This is the only code that needs a GPU."""

import ctypes
import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np
from cuda.bindings import driver as cu
from numpy.typing import DTypeLike, NDArray

from slotwise.kernels.cuda.compiler import Binary, compile_all, variant_of
from slotwise.kernels.cuda.device import Array, Blocks, DeviceFault, Launch, Variant

_TIMED_RUNS = 3


def _ok(result: tuple[Any, ...]) -> Any:
    if result[0] == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise MemoryError("CUDA error: out of memory")
    if result[0] != cu.CUresult.CUDA_SUCCESS:
        raise DeviceFault(result[0].name)
    return result[1] if len(result) > 1 else None


class Gpu:
    """Only the thread that made it may use it."""

    def __init__(self, index: int) -> None:
        _ok(cu.cuInit(0))
        device = _ok(cu.cuDeviceGet(index))
        # The primary context is the one that ggml uses, so a second one takes no memory.
        _ok(cu.cuCtxSetCurrent(_ok(cu.cuDevicePrimaryCtxRetain(device))))

        def attribute(name: str) -> int:
            code = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
            return int(_ok(cu.cuDeviceGetAttribute(code, device)))

        major, minor = attribute("COMPUTE_CAPABILITY_MAJOR"), attribute("COMPUTE_CAPABILITY_MINOR")
        self.capability = 10 * major + minor
        model = _ok(cu.cuDeviceGetName(128, device)).split(b"\0")[0].decode()
        self.name = f"{model} (sm_{self.capability})"
        self.allocated_bytes = 0
        self._shared_bytes = attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
        self._stream = _ok(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING))
        # The bindings have only the form of this that came with CUDA 12.8.
        self._elapsed = ctypes.CDLL("libcuda.so.1").cuEventElapsedTime
        self._binaries: dict[Variant, Binary] = {}
        self._functions: dict[Variant, Any] = {}

    def allocate(self, dtype: DTypeLike, *shape: int) -> Array:
        size_bytes = math.prod(shape) * np.dtype(dtype).itemsize
        address = int(_ok(cu.cuMemAlloc(max(1, size_bytes))))
        _ok(cu.cuMemsetD8Async(address, 0, size_bytes, self._stream))
        self.allocated_bytes += size_bytes
        return Array(address, np.dtype(dtype), shape)

    def free(self, array: Array) -> None:
        self.mark()()
        _ok(cu.cuMemFree(array.address))
        self.allocated_bytes -= array.size_bytes

    def pinned(self, dtype: DTypeLike, *shape: int) -> NDArray[Any]:
        size_bytes = math.prod(shape) * np.dtype(dtype).itemsize
        memory = (ctypes.c_char * size_bytes).from_address(_ok(cu.cuMemAllocHost(size_bytes)))
        return np.frombuffer(memoryview(memory), dtype).reshape(shape)

    def write(self, target: Array, source: NDArray[Any]) -> None:
        assert source.flags.c_contiguous and source.nbytes <= target.size_bytes
        _ok(cu.cuMemcpyHtoDAsync(target.address, source.ctypes.data, source.nbytes, self._stream))

    def read(self, target: NDArray[Any], source: Array) -> None:
        assert target.flags.c_contiguous and target.nbytes <= source.size_bytes
        _ok(cu.cuMemcpyDtoHAsync(target.ctypes.data, source.address, target.nbytes, self._stream))

    def copy(self, target: Array, source: Array) -> None:
        assert source.size_bytes <= target.size_bytes
        _ok(cu.cuMemcpyDtoDAsync(target.address, source.address, source.size_bytes, self._stream))

    def compile(self, launches: Iterable[Launch]) -> None:
        if missing := {variant_of(launch) for launch in launches} - self._binaries.keys():
            self._binaries |= compile_all(self.capability, missing)

    def fits(self, launch: Launch) -> bool:
        self.compile([launch])
        return self._binaries[variant_of(launch)].shared_bytes <= self._shared_bytes

    def run(self, launches: Iterable[Launch]) -> None:
        for launch in launches:
            variant = variant_of(launch)
            function, binary = self._function(variant), self._binaries[variant]
            constants = dict(variant.constants)
            named = zip(launch.kernel.arg_names, launch.arguments, strict=True)
            values = [w for name, value in named if name not in constants for w in _words(value)]
            values += [ctypes.c_uint64(0)] * (binary.parameters - len(values))
            addresses = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
            shape = *(*launch.grid, 1, 1)[:3], 32 * launch.warps, 1, 1, binary.shared_bytes
            _ok(cu.cuLaunchKernel(function, *shape, self._stream, ctypes.addressof(addresses), 0))

    def capture(self, launches: Sequence[Launch]) -> Callable[[], None]:
        executable = self._graph(launches)
        _ok(cu.cuGraphUpload(executable, self._stream))
        return partial(self._replay, executable)

    def mark(self) -> Callable[[], None]:
        event = self._event()

        def wait() -> None:
            _ok(cu.cuEventSynchronize(event))
            _ok(cu.cuEventDestroy(event))

        return wait

    def timed(self, work: Callable[[], None]) -> Callable[[], float]:
        start = self._event()
        work()
        stop = self._event()

        def seconds() -> float:
            _ok(cu.cuEventSynchronize(stop))
            took_ms, events = ctypes.c_float(), (ctypes.c_void_p(int(e)) for e in (start, stop))
            _ok((cu.CUresult(self._elapsed(ctypes.byref(took_ms), *events)),))
            _ok(cu.cuEventDestroy(start))
            _ok(cu.cuEventDestroy(stop))
            return took_ms.value / 1000

        return seconds

    def seconds(self, launches: Sequence[Launch]) -> float:
        executable = self._graph(launches)
        run = partial(self._replay, executable)
        timers = [self.timed(run) for _ in range(_TIMED_RUNS + 1)]
        # The first also pays for sending the graph to the card.
        _, *times_s = [timer() for timer in timers]
        _ok(cu.cuGraphExecDestroy(executable))
        return min(times_s)

    def _replay(self, executable: Any) -> None:
        _ok(cu.cuGraphLaunch(executable, self._stream))

    def _event(self) -> Any:
        event = _ok(cu.cuEventCreate(0))
        _ok(cu.cuEventRecord(event, self._stream))
        return event

    def _graph(self, launches: Sequence[Launch]) -> Any:
        # Code cannot be loaded during a capture.
        for launch in launches:
            self._function(variant_of(launch))
        mode = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        _ok(cu.cuStreamBeginCapture(self._stream, mode))
        self.run(launches)
        graph = _ok(cu.cuStreamEndCapture(self._stream))
        executable = _ok(cu.cuGraphInstantiate(graph, 0))
        _ok(cu.cuGraphDestroy(graph))
        return executable

    def _function(self, variant: Variant) -> Any:
        if variant not in self._functions:
            if variant not in self._binaries:
                self._binaries |= compile_all(self.capability, [variant])
            binary = self._binaries[variant]
            module = _ok(cu.cuModuleLoadData(binary.cubin))
            function = _ok(cu.cuModuleGetFunction(module, binary.name.encode()))
            most = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            _ok(cu.cuFuncSetAttribute(function, most, binary.shared_bytes))
            self._functions[variant] = function
        return self._functions[variant]


def _words(value: Array | Blocks | int | float) -> list[Any]:
    if isinstance(value, Array):
        return [ctypes.c_uint64(value.address)]
    if not isinstance(value, Blocks):
        return [ctypes.c_float(value) if isinstance(value, float) else ctypes.c_int32(value)]
    (rows, columns), narrow, wide = value.array.shape, cu.cuuint32_t, cu.cuuint64_t
    # Triton copies a block in pieces of 128 bytes a row, which it expects to be swizzled.
    found = _ok(
        cu.cuTensorMapEncodeTiled(
            cu.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_FLOAT16,
            2,
            value.array.address,
            [wide(columns), wide(rows)],
            [wide(2 * columns)],
            [narrow(64), narrow(value.rows)],
            [narrow(1), narrow(1)],
            cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            cu.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
            cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    )
    tensor_map = (ctypes.c_char * 128).from_buffer_copy(ctypes.string_at(found.getPtr(), 128))
    return [tensor_map, *map(ctypes.c_int32, (rows, columns)), *map(ctypes.c_int64, (columns, 1))]
