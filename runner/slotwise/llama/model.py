"""A model, loaded as its memory plan says."""

import ctypes
import mmap
import os
from pathlib import Path

import llama_cpp

from slotwise.llama.devices import REINSTALL
from slotwise.llama.planning import placement_of, plan_model
from slotwise.llama.weights import Weights, amx_is_broken
from slotwise.models.shards import shard_paths
from slotwise.settings import Settings

_BROKEN_AMX = (
    "the compiler broke llama-cpp-python's AMX kernels, so they are off and batches are several "
    f"times slower. To rebuild: CXXFLAGS='-fno-dse -fno-tree-dse' {REINSTALL}"
)
_MAPS = Path("/proc/self/maps")


class Model(Weights):
    def __init__(self, path: Path, settings: Settings) -> None:
        self.plan = plan_model(path, settings)
        super().__init__(path, placement_of(self.plan))
        # Bytes by device.
        self.buffers = self.log.buffers("model")
        self.weights_bytes = self.buffers.total()
        self.mapped_bytes = self.log.buffers("model", "CPU_Mapped").total()
        if self.log.buffers("model", r"(?!\S+_Mapped)\S+").total():
            _release_pages(path)
        quantized = (
            llama_cpp.llama_model_ftype(self.pointer) & 1023 != llama_cpp.LLAMA_FTYPE_ALL_F32
        )
        slowed = amx_is_broken() and quantized and not self.plan.gpus
        self.warnings = [*self.plan.warnings, *[_BROKEN_AMX] * slowed]


def _release_pages(path: Path) -> None:
    """Weights that were copied out of the file would otherwise be resident twice.

    The pages that are still in use come back from the page cache when they are next read.
    """
    names = {os.fsencode(shard.resolve()) for shard in shard_paths(path)}
    for line in _MAPS.read_bytes().splitlines() if _MAPS.exists() else ():
        span, rights, *_, name = line.split(maxsplit=5)
        if rights == b"r--s" and name in names:
            start, end = (int(address, 16) for address in span.split(b"-"))
            place = ctypes.c_void_p(start), ctypes.c_size_t(end - start)
            ctypes.CDLL(None).madvise(*place, mmap.MADV_DONTNEED)
