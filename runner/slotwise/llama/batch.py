"""A llama_batch over Python arrays, so that it fills without a ctypes call for each token."""

import ctypes
from array import array
from collections.abc import Iterable
from typing import Any

import llama_cpp

from slotwise.engine.core.step import Run


class Batch:
    def __init__(self, capacity: int) -> None:
        self._tokens, self._positions, self._slots = (array("i", [0] * capacity) for _ in range(3))
        self._outputs = array("b", [0] * capacity)
        first_slot = self._slots.buffer_info()[0]
        slot_pointers = (ctypes.c_void_p * capacity)(
            *range(first_slot, first_slot + 4 * capacity, 4)
        )
        self._batch = llama_cpp.llama_batch(
            token=_shared(self._tokens, ctypes.c_int32),
            pos=_shared(self._positions, ctypes.c_int32),
            n_seq_id=_shared(array("i", [1] * capacity), ctypes.c_int32),
            seq_id=ctypes.cast(slot_pointers, ctypes.POINTER(ctypes.POINTER(ctypes.c_int32))),
            logits=_shared(self._outputs, ctypes.c_int8),
        )

    def fill(self, runs: Iterable[Run]) -> llama_cpp.llama_batch:
        at = 0
        for slot, position, tokens, outputs in runs:
            assert at + len(tokens) <= len(self._tokens), "libllama aborts on too large a batch"
            silent = len(tokens) - outputs
            for offset, token in enumerate(tokens):
                self._tokens[at], self._positions[at] = token, position + offset
                self._slots[at], self._outputs[at] = slot, offset >= silent
                at += 1
        self._batch.n_tokens = at
        return self._batch


def _shared(values: "array[int]", kind: Any) -> Any:
    return (kind * len(values)).from_buffer(values)
