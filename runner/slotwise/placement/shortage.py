"""How native code words a want of memory, and how a runner passes it on."""

import re

from slotwise_protocol.errors import ErrorCode, SlotwiseError

_PREFIX = "out of memory: "
_WORDS = re.compile(
    r"out ?of ?(device|host)? ?memory|(failed|unable) to allocate(?!.*pinned)|insufficient memory"
    r"|cannot allocate memory|alloc_failed|allocation failed|bad_alloc|MemoryError",
    re.IGNORECASE,
)
_GPU = re.compile(r"cuda|cublas|rocm|\bhip|metal|mtl|iogpu|vulkan|vk::|sycl", re.IGNORECASE)


def tells_of_shortage(line: str) -> bool:
    return bool(_WORDS.search(line))


def is_on_gpu(cause: str) -> bool:
    return bool(_GPU.search(cause)) and "_Host" not in cause


def out_of_memory(cause: str) -> SlotwiseError:
    return SlotwiseError(ErrorCode.LOAD_FAILED, _PREFIX + cause)


def cause_of_shortage(error: SlotwiseError) -> str | None:
    """What ran out, if that is what a runner's last message says."""
    if error.code == ErrorCode.LOAD_FAILED and error.message.startswith(_PREFIX):
        return error.message.removeprefix(_PREFIX)
    if error.code == ErrorCode.INTERNAL_ERROR and re.match(r"\w*MemoryError\(", error.message):
        return error.message
    return None
