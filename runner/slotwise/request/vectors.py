"""Embeddings and rankings as callers get them. Plain arrays, since the server holds no numpy."""

import math
from array import array
from collections.abc import Sequence
from typing import Any

import anyio.lowlevel
from msgspec import Raw, Struct, json

from slotwise_protocol.errors import refusal
from slotwise_protocol.messages import Embedded
from slotwise_protocol.request import Options

MAX_INPUTS = 2048
# A few milliseconds of arithmetic, after which other requests get their turn.
_VECTORS_A_TURN = 32


class RankedDocument(Struct, frozen=True):
    # Its place among the documents that were given.
    index: int
    score: float
    document: str
    truncated_tokens: int = 0


def embed_fields(options: Options) -> dict[str, Any]:
    """The options that bear on an embedding, as fields of `Embed` and `Rerank`."""
    return {"truncate": options.truncate, "window": options.window, "priority": options.priority}


async def unit_vectors(replies: Sequence[Embedded], dimensions: int | None) -> "list[array[float]]":
    """Each cut to its first `dimensions`, then scaled to length 1."""
    vectors = []
    for count, reply in enumerate(replies, 1):
        vector = array("f", reply.vector)
        if (dimensions or 0) > len(vector):
            raise refusal("dimensions", f"this model's vectors have only {len(vector)}")
        vector = vector[: dimensions or None]
        length = math.hypot(*vector) or 1.0
        vectors.append(array("f", [value / length for value in vector]))
        if count % _VECTORS_A_TURN == 0:
            await anyio.lowlevel.checkpoint()
    return vectors


def ranking(replies: Sequence[Embedded], documents: Sequence[str]) -> list[RankedDocument]:
    """The best first. Documents with equal scores keep their order."""
    scored = (
        RankedDocument(index, array("f", reply.vector)[0], document, reply.truncated_tokens)
        for index, (reply, document) in enumerate(zip(replies, documents, strict=True))
    )
    return sorted(scored, key=lambda each: -each.score)


def as_json(vector: "array[float]") -> Raw:
    """Encoded at once, so that a request's millions of numbers are never all objects."""
    return Raw(json.encode(vector.tolist()))
