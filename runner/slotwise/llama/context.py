"""The KV pool in libllama. It executes the core's plans."""

import time
from collections.abc import Iterable, Sequence

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from slotwise.core.step import DecodeError, Fork, Operation, Run
from slotwise.llama.batch import Batch
from slotwise.llama.log import GPU_BUFFERS, Log
from slotwise.llama.model import Model
from slotwise.placement.sizing import Sizes
from slotwise.settings import KvType
from slotwise_protocol.errors import ErrorCode, SlotwiseError

_GGML_TYPES: dict[KvType, int] = {"f32": 0, "f16": 1, "q4_0": 2, "q8_0": 8, "bf16": 30}
# Scoring a prompt takes a row of logits for each token, however few the slots.
_LEAST_OUTPUTS = 64
# The return codes of llama_decode that leave the pool as it was.
_NO_CELLS, _BAD_BATCH = 1, -1


class Context:
    def __init__(self, model: Model, sizes: Sizes, kv_type: KvType) -> None:
        params = llama_cpp.llama_context_default_params()
        params.n_ctx = sizes.cells
        params.n_seq_max = sizes.slots
        params.n_outputs_max = self.batch_outputs = max(sizes.slots, _LEAST_OUTPUTS)
        # With a sliding window, anything but one micro-batch a call and a full-size pool
        # can give wrong logits and still report success.
        params.n_batch = params.n_ubatch = sizes.batch_tokens
        params.swa_full = True
        params.kv_unified = True
        params.flash_attn_type = llama_cpp.LLAMA_FLASH_ATTN_TYPE_AUTO
        params.n_threads = params.n_threads_batch = sizes.threads
        params.type_k = params.type_v = _GGML_TYPES[kv_type]
        pointer = llama_cpp.llama_init_from_model(model.pointer, params)
        log = Log()
        if not pointer:
            raise SlotwiseError(
                ErrorCode.LOAD_FAILED,
                f"cannot make a pool of {sizes.cells:,} {kv_type} cells for {model.name}: "
                f"{log.cause}. Try a smaller --kv-tokens or --slots, or another --kv-type",
            )
        self._pointer = pointer
        self._memory = llama_cpp.llama_get_memory(pointer)
        if not self._memory:
            llama_cpp.llama_free(pointer)
            raise SlotwiseError(
                ErrorCode.BAD_MODEL,
                f"{model.name} is a {model.architecture} model, which does not continue text",
            )
        assert llama_cpp.llama_n_ctx(pointer) == sizes.cells
        assert llama_cpp.llama_n_ubatch(pointer) == sizes.batch_tokens
        self.sizes = sizes
        self.cells_bytes = log.buffer_bytes("KV")
        self.state_bytes = log.buffer_bytes("RS")
        self.compute_bytes = log.buffer_bytes("compute|output")
        self.gpu_bytes = log.buffer_bytes("KV|RS|compute", GPU_BUFFERS)
        self.attends_per_sequence = bool(log.find("Flash Attention over K/V rows enabled"))
        self.decode_s = 0.0
        self._vocabulary = model.vocabulary
        self._batch = Batch(sizes.batch_tokens)

    def execute(self, operations: Iterable[Operation], runs: Sequence[Run]) -> NDArray[np.float32]:
        """Returns the rows of logits of all runs, in their order. The next call overwrites them."""
        for operation in operations:
            if isinstance(operation, Fork):
                source, target, length = operation
                llama_cpp.llama_memory_seq_cp(self._memory, source, target, 0, length)
            else:
                trimmed = self.trim(*operation)
                assert trimmed, "the core rewound memory that cannot be rewound"
        rows = sum(run.outputs for run in runs)
        assert rows <= self.batch_outputs, "libllama aborts on more outputs than it was told of"
        if runs:
            self._decode(runs)
        if not rows:
            return np.empty((0, self._vocabulary), np.float32)
        logits = llama_cpp.llama_get_logits(self._pointer)
        return np.ctypeslib.as_array(logits, (rows, self._vocabulary))

    def trim(self, slot: int, length: int) -> bool:
        return bool(llama_cpp.llama_memory_seq_rm(self._memory, slot, length, -1))

    def close(self) -> None:
        llama_cpp.llama_free(self._pointer)

    def _decode(self, runs: Sequence[Run]) -> None:
        batch = self._batch.fill(runs)
        began = time.perf_counter()
        code = llama_cpp.llama_decode(self._pointer, batch)
        llama_cpp.llama_synchronize(self._pointer)
        self.decode_s += time.perf_counter() - began
        if code:
            message = f"llama_decode returned {code}: {Log().cause}"
            raise DecodeError(message, damaged=code not in (_NO_CELLS, _BAD_BATCH))
