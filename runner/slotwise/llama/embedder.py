"""Embeddings, from a small context of their own that is made on first use.

Pooling needs a whole input in one micro-batch, so inputs share no cells and leave none behind.
"""

from array import array
from collections.abc import Sequence

import llama_cpp
import numpy as np

from slotwise.engine.core.sequence import TokenArray
from slotwise.engine.core.step import Run
from slotwise.llama.batch import Batch
from slotwise.llama.log import Log
from slotwise.llama.weights import Weights
from slotwise.placement.sizing import CELL_BLOCK, ContextSizes, round_up
from slotwise_protocol.errors import ErrorCode, SlotwiseError

MAX_INPUTS = 32
# The compute buffer grows with the longest input, so a longer one takes --ctx.
DEFAULT_WINDOW, MAX_WINDOW = 2048, 8192


def embedding_window(model: Weights, ctx: int | None) -> int:
    wanted = ctx if ctx and not model.generates_text else min(ctx or MAX_WINDOW, DEFAULT_WINDOW)
    # A model with learned positions aborts beyond them.
    return min(wanted, model.trained_window or wanted, MAX_WINDOW)


def embedding_sizes(window: int, threads: int) -> ContextSizes:
    cells = round_up(window, CELL_BLOCK)
    return ContextSizes(cells, MAX_INPUTS, cells, threads)


class Embedder:
    def __init__(self, model: Weights, threads: int, ctx: int | None) -> None:
        self.window = embedding_window(model, ctx)
        self._model = model
        self._sizes = embedding_sizes(self.window, threads)
        self._context: llama_cpp.llama_context_p | None = None
        self._batch = Batch(self.window)
        vocab = llama_cpp.llama_model_get_vocab(model.pointer)
        # What the model was trained to see around every input, whatever its file says of a BOS.
        self.prefix: list[int] = []
        self.suffix: list[int] = []
        if llama_cpp.llama_vocab_type(vocab) == llama_cpp.LLAMA_VOCAB_TYPE_WPM:
            self.prefix = [llama_cpp.llama_vocab_bos(vocab)]
            self.suffix = [llama_cpp.llama_vocab_sep(vocab)]
        elif llama_cpp.llama_vocab_get_add_eos(vocab):
            self.suffix = [llama_cpp.llama_vocab_eos(vocab)]
        if not model.generates_text:
            # The first pass packs the weights, which no request should wait for.
            self.embed([array("i", [0])])

    def embed(self, inputs: Sequence[TokenArray]) -> list[bytes]:
        """Takes at most MAX_INPUTS, of at most `window` tokens together. Gives float32 vectors."""
        context = self._context = self._context or self._open()
        if memory := llama_cpp.llama_get_memory(context):
            llama_cpp.llama_memory_clear(memory, False)
        runs = [Run(slot, 0, tokens, len(tokens)) for slot, tokens in enumerate(inputs)]
        if code := llama_cpp.llama_decode(context, self._batch.fill(runs)):
            message = f"llama_decode returned {code}: {Log().cause}"
            raise SlotwiseError(ErrorCode.DECODE_FAILED, message)
        width = llama_cpp.llama_model_n_embd_out(self._model.pointer)
        pooled = (llama_cpp.llama_get_embeddings_seq(context, run.slot) for run in runs)
        return [
            np.ctypeslib.as_array(vector, (width,)).astype("<f4").tobytes() for vector in pooled
        ]

    def _open(self) -> llama_cpp.llama_context_p:
        params = llama_cpp.llama_context_default_params()
        params.n_ctx = self._sizes.cells
        params.n_seq_max = self._sizes.slots
        params.n_batch = params.n_ubatch = self._sizes.batch_tokens
        params.n_threads = params.n_threads_batch = self._sizes.threads
        params.kv_unified = params.embeddings = True
        params.pooling_type = self._model.pooling or llama_cpp.LLAMA_POOLING_TYPE_MEAN
        context = self._model.new_context(params)
        cause = Log().cause
        if not context:
            message = f"there is no room for embeddings: {cause}. Try a smaller --kv-tokens"
            raise SlotwiseError(ErrorCode.LOAD_FAILED, message)
        return context
