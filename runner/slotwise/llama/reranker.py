"""What a reranker needs beyond an embedder: the form of its pairs, and BERT's two segments."""

from collections.abc import Sequence
from typing import Self

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from slotwise.engine.backend import PairFrame
from slotwise.engine.core.step import Run
from slotwise.llama.tensors import TensorRows
from slotwise.llama.weights import Weights, metadata
from slotwise_protocol.errors import ErrorCode, SlotwiseError

_FROM_SOURCE = "Give slotwise the model's safetensors repo or folder, which it converts itself"


def pair_format(model: Weights) -> PairFrame | str:
    """Refuses a file whose scores would be wrong."""
    template: bytes | None = llama_cpp.llama_model_chat_template(model.pointer, b"rerank")
    if complaint := _complaint(model, template):
        raise SlotwiseError(ErrorCode.BAD_MODEL, f"{model.name} {complaint}")
    if template:
        return template.decode(errors="replace")
    vocab = llama_cpp.llama_model_get_vocab(model.pointer)
    bos, sep = llama_cpp.llama_vocab_bos(vocab), llama_cpp.llama_vocab_sep(vocab)
    kind, eos = llama_cpp.llama_vocab_type(vocab), llama_cpp.llama_vocab_eos(vocab)
    if kind == llama_cpp.LLAMA_VOCAB_TYPE_WPM:
        frame = PairFrame([bos], [sep], [sep])
    elif kind == llama_cpp.LLAMA_VOCAB_TYPE_UGM:
        # XLM-RoBERTa's. Older files do not say that it has two separators.
        frame = PairFrame([bos], [eos, eos], [eos])
    else:
        end = [sep if eos < 0 else eos] * llama_cpp.llama_vocab_get_add_eos(vocab)
        start = [bos] * llama_cpp.llama_vocab_get_add_bos(vocab)
        frame = PairFrame(start, end + [sep] * llama_cpp.llama_vocab_get_add_sep(vocab), end)
    if not frame.between or any(token < 0 for part in frame for token in part):
        message = f"{model.name} names no tokens to part a query from a document. {_FROM_SOURCE}"
        raise SlotwiseError(ErrorCode.BAD_MODEL, message)
    return frame


def _complaint(model: Weights, template: bytes | None) -> str | None:
    names = {tensor.name for tensor in model.header.tensors}
    labels = llama_cpp.llama_model_n_cls_out(model.pointer)
    if names.isdisjoint(("cls.weight", "cls.output.weight")):
        return "is marked as a reranker, but has no head to score with. Use another GGUF of it"
    if model.architecture == "bert" and "cls.weight" not in names:
        return f"is a reranker that lost its pooler when it was converted. {_FROM_SOURCE}"
    if labels > 1 and llama_cpp.llama_model_cls_label(model.pointer, 0) != b"yes":
        return f"is a classifier with {labels} labels, where a reranker gives one score"
    if template and (template.count(b"{document}") != 1 or b"{query}" not in template):
        return "has a rerank template without {query} and one {document}. Use another GGUF of it"
    if not template and model.causal and metadata(model.pointer, "tokenizer.chat_template"):
        return "is a reranker that has no rerank template. Use a newer GGUF of it"
    return None


class Segments:
    """BERT marks the query's tokens with type 0, and the document's with type 1.

    libllama adds type 0 to them all. So tokens go in as their embeddings, and those of the
    document carry the difference between the two types.
    """

    def __init__(self, tokens: TensorRows, types: TensorRows, separator: int) -> None:
        first, second = types.read([0, 1])
        self._tokens, self._difference, self._separator = tokens, second - first, separator

    @classmethod
    def of(cls, model: Weights, pair: PairFrame | str | None) -> Self | None:
        """None if the model tells the two apart by their separator alone, as RoBERTa does."""
        if not isinstance(pair, PairFrame) or len(pair.between) != 1:
            return None
        types = TensorRows.find(model.header, "token_types.weight")
        tokens = TensorRows.find(model.header, "token_embd.weight")
        return cls(tokens, types, *pair.between) if tokens and types and types.count > 1 else None

    def rows(self, runs: Sequence[Run]) -> NDArray[np.float32]:
        rows, start = self._tokens.read(np.concatenate([run.tokens for run in runs])), 0
        for run in runs:
            end = start + len(run.tokens)
            if self._separator in run.tokens:
                rows[start + run.tokens.index(self._separator) + 1 : end] += self._difference
            start = end
        return rows
