"""Turns native code's words for a want of memory into an error that carries it as data."""

import re

from slotwise_protocol.errors import ErrorCode, RunnerExit, SlotwiseError

_WORDS = re.compile(
    r"out ?of ?(device|host)? ?memory|(failed|unable) to allocate(?!.*pinned)|insufficient memory"
    r"|cannot allocate memory|alloc_failed|allocation failed|bad_alloc|MemoryError",
    re.IGNORECASE,
)
_GPU = re.compile(
    r"cuda|cublas|rocm|\bhip|metal|mtl|iogpu|vulkan|vk::|sycl|opencl|\b(rpc|musa|cann)\d",
    re.IGNORECASE,
)


def tells_of_shortage(line: str) -> bool:
    return bool(_WORDS.search(line))


def out_of_memory(cause: str) -> SlotwiseError:
    """`cause` is in native code's words, which are read here and nowhere later."""
    on_gpu = _GPU.search(cause) and "_Host" not in cause
    how = RunnerExit("out of memory", short_of="gpu" if on_gpu else "host")
    return SlotwiseError(ErrorCode.LOAD_FAILED, f"out of memory: {cause}", exit=how)
