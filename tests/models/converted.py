"""Runs a converted model in this process."""

from contextlib import closing
from unittest.mock import patch

import llama_cpp
import numpy as np

from slotwise.llama.tokenizer import LlamaTokenizer
from slotwise.llama.weights import Placement, Weights


def load(path, **options):
    threads = {"n_threads": 1, "n_threads_batch": 1}
    params = llama_cpp.llama_model_default_params()
    params.use_extra_bufts = False  # The AMX kernels for Q8_0 crash; the runner avoids them too.
    with patch("llama_cpp.llama_cpp.llama_model_default_params", return_value=params):
        return closing(llama_cpp.Llama(str(path), n_ctx=256, verbose=False, **threads, **options))


def logits(path, tokens):
    with load(path, logits_all=True) as model:
        model.eval(tokens)
        return model.scores[: len(tokens)].copy()


def pooled(path, text, width):
    """libllama's tokens for a text, with the special ones, and their vector or score."""
    with load(path, embedding=True) as model:
        tokens = model.tokenize(text.encode())
        ids = (llama_cpp.llama_token * len(tokens))(*tokens)
        batch = llama_cpp.llama_batch_get_one(ids, len(ids))
        assert llama_cpp.llama_decode(model.ctx, batch) == 0
        return tokens, np.array(llama_cpp.llama_get_embeddings_seq(model.ctx, 0)[:width])


def tokenizer_of(path):
    """The runner's tokenizer. Its model lives until exit."""
    return LlamaTokenizer(Weights(path, Placement()).pointer)


def relative_error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)
