"""Keeps what is resident to what is in use: one copy of the weights, and the cells that are filled.

Both work on Linux alone. Elsewhere nothing is released.
"""

import ctypes
import mmap
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import CFUNCTYPE, c_size_t, c_uint8, c_void_p
from pathlib import Path

from slotwise.kernels.ggml import Buffer, BufferType
from slotwise.llama.native import ggml
from slotwise.models.shards import shard_paths

_RELEASES = sys.platform == "linux"
_Allocate = CFUNCTYPE(c_void_p, c_void_p, c_size_t)


class FilePages:
    """The pages of a model's files. One that is released comes back when it is next read."""

    def __init__(self, path: Path) -> None:
        names = {os.fsencode(shard.resolve()) for shard in shard_paths(path)}
        self._spans = []
        for line in Path("/proc/self/maps").read_bytes().splitlines() if _RELEASES else ():
            span, rights, *_, name = line.split(maxsplit=5)
            if rights == b"r--s" and name in names:
                self._spans.append(range(*(int(address, 16) for address in span.split(b"-"))))

    def release(self, start: int = 0, size_bytes: int = sys.maxsize) -> None:
        for span in self._spans:
            _release(max(start, span.start), min(start + size_bytes, span.stop))


@contextmanager
def lazy_buffers() -> Iterator[None]:
    """The CPU buffers that ggml makes meanwhile take memory only as they are written to.

    libllama writes zeros over a new pool, which would make all of it resident at once.
    """
    kind = BufferType.from_address(ggml("backend_cpu_buffer_type").value or 0)
    original = kind.allocate

    def allocate(buffer_type: int, size_bytes: int) -> int | None:
        buffer: int | None = _Allocate(original)(buffer_type, size_bytes)
        if buffer and _RELEASES and (found := Buffer.from_address(buffer)).size == size_bytes:
            found.clear = ctypes.cast(_CLEAR, c_void_p)
        return buffer

    callback = _Allocate(allocate)
    kind.allocate = ctypes.cast(callback, c_void_p)
    try:
        yield
    finally:
        kind.allocate = original


def _clear(buffer: int, value: int) -> None:
    start = ggml("backend_buffer_get_base", c_void_p(buffer)).value or 0
    stop = start + Buffer.from_address(buffer).size
    # A released page comes back as zeros.
    released = (not value and _release(start, stop)) or range(start, start)
    ctypes.memset(start, value, released.start - start)
    ctypes.memset(released.stop, value, stop - released.stop)


_CLEAR = CFUNCTYPE(None, c_void_p, c_uint8)(_clear)


def _release(start: int, stop: int) -> range | None:
    """Gives the system back the whole pages in a span. Returns their span, if it took them."""
    pages = range(start + -start % mmap.PAGESIZE, stop - stop % mmap.PAGESIZE)
    place = c_void_p(pages.start), c_size_t(len(pages))
    return pages if pages and not ctypes.CDLL(None).madvise(*place, mmap.MADV_DONTNEED) else None
