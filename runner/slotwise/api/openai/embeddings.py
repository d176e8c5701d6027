"""/v1/embeddings."""

import base64

from slotwise.api.link import Link
from slotwise.request.openai import OPENAI, EmbeddingFields, Json, named_prompts
from slotwise.request.options import merge_options
from slotwise.request.vectors import MAX_INPUTS, as_json, unit_vectors
from slotwise_protocol.errors import refusal
from slotwise_protocol.request import Tokens

_FOREIGN_IDS = (
    "token ids from another tokenizer would give a vector of nonsense. Send text: in LangChain's "
    "OpenAIEmbeddings, set check_embedding_ctx_length=False. If these ids are this model's own, "
    "set own_token_ids to true"
)


async def embeddings(fields: EmbeddingFields, link: Link) -> Json:
    inputs = named_prompts(fields.input, "input", MAX_INPUTS)
    if not fields.own_token_ids and any(isinstance(each, Tokens) for each in inputs.values()):
        raise refusal("input", _FOREIGN_IDS)
    options = merge_options(OPENAI.read(fields), link.defaults.options)
    replies = await link.embed(inputs, options)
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
