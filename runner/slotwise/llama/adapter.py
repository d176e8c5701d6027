"""A LoRA adapter in libllama, and the memory that it takes."""

import ctypes
import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import llama_cpp

from slotwise.llama.log import Log
from slotwise.models.header import TensorInfo, read_shard
from slotwise.settings import Settings
from slotwise_protocol.errors import ErrorCode, SlotwiseError


def adapter_tensors(settings: Settings) -> tuple[TensorInfo, ...]:
    """Each is named after the weights that it changes, and is loaded onto their device."""
    return read_shard(Path(settings.lora)).tensors if settings.lora else ()


def adapter_compute_bytes(tensors: Sequence[TensorInfo], tokens: int, outputs: int) -> int:
    """What an adapter adds to a batch's buffer: the widest product is made a second time.

    A dry run cannot tell, as libllama sizes the buffer for an adapter only at the first decode.
    """
    sizes = (
        4 * sum(tensor.shape[:2]) * (outputs if tensor.name.startswith("output.") else tokens)
        for tensor in tensors
        if tensor.name.endswith(".lora_b")
    )
    return max(sizes, default=0)


class Adapter:
    """libllama frees it with its model."""

    def __init__(self, model: llama_cpp.llama_model_p, path: Path) -> None:
        pointer = llama_cpp.llama_adapter_lora_init(model, os.fsencode(path))
        log = Log()
        if not pointer:
            log.raise_for_shortage()
            raise SlotwiseError(ErrorCode.BAD_MODEL, f"cannot load {path.name}: {log.cause}")
        self._pointer = pointer
        # Bytes by device. Each matrix lies with the weights that it changes.
        self.buffers: Counter[str] = log.buffers("LoRA")

    def attach(self, context: llama_cpp.llama_context_p) -> None:
        adapters = (llama_cpp.llama_adapter_lora_p_ctypes * 1)(self._pointer)
        llama_cpp.llama_set_adapters_lora(context, adapters, 1, (ctypes.c_float * 1)(1))
