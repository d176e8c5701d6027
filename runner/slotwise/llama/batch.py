"""A llama_batch over numpy arrays, so that it fills without a ctypes call for each token."""

import ctypes
from array import array
from collections.abc import Iterable

import llama_cpp
import numpy as np

from slotwise.core.step import Run


class Batch:
    def __init__(self, capacity: int) -> None:
        self._tokens, self._positions, self._slots = np.zeros((3, capacity), np.int32)
        self._ones = np.ones(capacity, np.int32)
        self._outputs = np.zeros(capacity, np.int8)
        self._slot_pointers = self._slots.ctypes.data + 4 * np.arange(capacity, dtype=np.uintp)
        int32s = ctypes.POINTER(ctypes.c_int32)
        self._batch = llama_cpp.llama_batch(
            token=self._tokens.ctypes.data_as(int32s),
            pos=self._positions.ctypes.data_as(int32s),
            n_seq_id=self._ones.ctypes.data_as(int32s),
            seq_id=self._slot_pointers.ctypes.data_as(ctypes.POINTER(int32s)),
            logits=self._outputs.ctypes.data_as(ctypes.POINTER(ctypes.c_int8)),
        )

    def fill(self, runs: Iterable[Run]) -> llama_cpp.llama_batch:
        tokens, positions, slots, outputs = array("i"), array("i"), array("i"), array("i")
        for run in runs:
            tokens += run.tokens
            positions.extend(range(run.position, run.position + len(run.tokens)))
            slots.extend([run.slot] * len(run.tokens))
            outputs.extend(range(len(tokens) - run.outputs, len(tokens)))
        count = self._batch.n_tokens = len(tokens)
        assert count <= len(self._tokens), "libllama aborts on a batch over its limit"
        self._tokens[:count] = tokens
        self._positions[:count] = positions
        self._slots[:count] = slots
        self._outputs[:count] = 0
        self._outputs[np.frombuffer(outputs, np.int32)] = 1
        return self._batch
