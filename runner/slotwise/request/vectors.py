"""Embeddings as callers get them. Plain arrays, since the server holds no numpy."""

import math
from array import array
from collections.abc import Sequence
from typing import Any

import anyio.lowlevel
from msgspec import Raw, json

from slotwise_protocol.errors import refusal
from slotwise_protocol.messages import Embedded
from slotwise_protocol.request import Options

MAX_INPUTS = 2048
# A few milliseconds of arithmetic, after which other requests get their turn.
_VECTORS_A_TURN = 32


def embed_fields(options: Options) -> dict[str, Any]:
    """The options that bear on an embedding, as fields of `Embed`."""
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


def as_json(vector: "array[float]") -> Raw:
    """Encoded at once, so that a request's millions of numbers are never all objects."""
    return Raw(json.encode(vector.tolist()))
