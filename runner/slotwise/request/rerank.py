"""The body of a request to rerank, as Cohere, vLLM and llama-server take it."""

import math
from collections.abc import Mapping
from typing import Annotated, Any

from msgspec import Meta, Struct

from slotwise.request.openai import OPENAI
from slotwise.request.options import merge_options
from slotwise.request.vectors import MAX_INPUTS, embed_fields
from slotwise_protocol.errors import SlotwiseError
from slotwise_protocol.request import Count, CountOrAll, PositiveCount, Priority, Window

# Each would change the scores, unless it has one of these values.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "rank_fields": ([], ["text"]),
    "max_chunks_per_doc": (1,),
    "instruction": ("",),
}
# libllama gives their probability of "yes", and any other reranker's logit.
_GIVE_SHARES = ("qwen3", "qwen3vl")
_LEAST_SHARE = 1e-38  # a float32 may round a share to 0 or to 1


class TextDocument(Struct):
    text: str


class RerankFields(Struct):
    query: str
    documents: Annotated[list[str | TextDocument], Meta(max_length=MAX_INPUTS)]
    model: str | None = None
    # 0 is vLLM's way to ask for all.
    top_n: Count | None = None
    return_documents: bool | None = None
    num_ctx: Window | None = None
    truncate: bool | None = None
    priority: Priority | None = None
    # Cohere's and vLLM's ways to ask for truncation.
    max_tokens_per_doc: PositiveCount | None = None
    truncate_prompt_tokens: CountOrAll | None = None
    rank_fields: Any = None
    max_chunks_per_doc: Any = None
    instruction: Any = None
    # False asks for the model's logits, in place of scores from 0 to 1.
    use_activation: bool | None = None

    def __post_init__(self) -> None:
        for name, neutral in _NEUTRAL.items():
            if getattr(self, name) not in (None, *neutral):
                raise SlotwiseError.unsupported(name)

    @property
    def texts(self) -> list[str]:
        return [each if isinstance(each, str) else each.text for each in self.documents]

    def relevance(self, output: float, architecture: str) -> float:
        is_share, wants_share = architecture in _GIVE_SHARES, self.use_activation is not False
        if is_share == wants_share:
            return output
        if wants_share:
            return math.exp(min(output, 0)) / (1 + math.exp(-abs(output)))  # it cannot overflow
        return math.log(max(output, _LEAST_SHARE) / max(1 - output, _LEAST_SHARE))

    def wire_fields(self, defaults: Mapping[str, Any], truncate: bool) -> dict[str, Any]:
        """Its options, as fields of `Rerank`. `truncate` is the route's default."""
        given = OPENAI.read(self)
        if truncate or self.max_tokens_per_doc or self.truncate_prompt_tokens:
            given.setdefault("truncate", True)
        if (most := self.truncate_prompt_tokens or 0) > 0:
            given["window"] = max(2, min(most, given.get("window", most)))
        fields = embed_fields(merge_options(given, defaults))
        return fields | {"document_tokens": self.max_tokens_per_doc}
