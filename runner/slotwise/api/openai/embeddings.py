"""/v1/embeddings."""

import base64
from typing import Literal

from msgspec import Struct

from slotwise.api.link import Link
from slotwise.api.openai.prompts import Prompts, named_prompts
from slotwise.api.openai.replies import Json
from slotwise.api.refusals import refusal
from slotwise.api.vectors import MAX_INPUTS, as_json, unit_vectors
from slotwise_protocol.request import PositiveCount, Priority, Tokens, Window

_FOREIGN_IDS = (
    "token ids from another tokenizer would give a vector of nonsense. Send text: in LangChain's "
    "OpenAIEmbeddings, set check_embedding_ctx_length=False. If these ids are this model's own, "
    "set own_token_ids to true"
)


class EmbeddingFields(Struct):
    model: str | None = None
    input: Prompts = None
    own_token_ids: bool | None = None
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: PositiveCount | None = None
    num_ctx: Window | None = None
    truncate: bool | None = None
    priority: Priority | None = None


async def embeddings(fields: EmbeddingFields, link: Link) -> Json:
    inputs = named_prompts(fields.input, "input", MAX_INPUTS)
    if not fields.own_token_ids and any(isinstance(each, Tokens) for each in inputs.values()):
        raise refusal("input", _FOREIGN_IDS)
    replies = await link.embed(
        inputs,
        truncate=bool(fields.truncate),
        window=fields.num_ctx,
        priority=fields.priority or 0,
    )
    vectors, data = await unit_vectors(replies, fields.dimensions), []
    for index, (reply, vector) in enumerate(zip(replies, vectors, strict=True)):
        packed = fields.encoding_format == "base64"
        numbers = base64.b64encode(vector).decode() if packed else as_json(vector)
        entry = {"object": "embedding", "index": index, "embedding": numbers}
        data.append(entry | _cut(reply.truncated_tokens))
    tokens = sum(reply.prompt_tokens for reply in replies)
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    usage |= _cut(sum(reply.truncated_tokens for reply in replies))
    model = fields.model or link.model.name
    return {"object": "list", "data": data, "model": model, "usage": usage}


def _cut(tokens: int) -> dict[str, int]:
    return {"truncated_tokens": tokens} if tokens else {}
