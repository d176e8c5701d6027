"""/v1/embeddings."""

import base64
from typing import Literal

from msgspec import Struct

from slotwise.api.link import Link
from slotwise.api.openai.prompts import Prompts, named_prompts
from slotwise.api.openai.replies import Json
from slotwise.api.vectors import MAX_INPUTS, unit_vectors
from slotwise_protocol.request import PositiveCount, Priority, Window


class EmbeddingFields(Struct):
    model: str | None = None
    input: Prompts = None
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: PositiveCount | None = None
    num_ctx: Window | None = None
    truncate: bool | None = None
    priority: Priority | None = None


async def embeddings(fields: EmbeddingFields, link: Link) -> Json:
    replies = await link.embed(
        named_prompts(fields.input, "input", MAX_INPUTS),
        truncate=bool(fields.truncate),
        window=fields.num_ctx,
        priority=fields.priority or 0,
    )
    vectors, data = await unit_vectors(replies, fields.dimensions), []
    for index, (reply, vector) in enumerate(zip(replies, vectors, strict=True)):
        packed = fields.encoding_format == "base64"
        numbers = base64.b64encode(vector).decode() if packed else vector.tolist()
        entry = {"object": "embedding", "index": index, "embedding": numbers}
        data.append(entry | _cut(reply.truncated_tokens))
    tokens = sum(reply.prompt_tokens for reply in replies)
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    usage |= _cut(sum(reply.truncated_tokens for reply in replies))
    model = fields.model or link.model.name
    return {"object": "list", "data": data, "model": model, "usage": usage}


def _cut(tokens: int) -> dict[str, int]:
    return {"truncated_tokens": tokens} if tokens else {}
