"""Embeds any number of texts into one array."""

from collections.abc import Iterable
from contextlib import aclosing
from typing import Any

import numpy as np
from msgspec import Struct
from msgspec.structs import asdict
from numpy.typing import NDArray

from slotwise.client.checks import check_many, checked
from slotwise.client.flight import Flight
from slotwise.supervisor.supervisor import Supervisor
from slotwise_protocol.errors import SlotwiseError
from slotwise_protocol.request import Priority, Text, Window

Vectors = NDArray[np.float32]

_IN_FLIGHT = 256


class _Fields(Struct, forbid_unknown_fields=True):
    truncate: bool = False
    window: Window | None = None
    priority: Priority = 0


async def embed(
    supervisor: Supervisor, texts: str | Iterable[str], normalize: bool = True, **keywords: Any
) -> Vectors:
    items = [texts] if isinstance(texts, str) else texts
    check_many(items, "texts")
    fields = asdict(checked(keywords, _Fields, "embed"))

    async def one(text: str, _: int) -> bytes:
        try:
            (reply,) = await supervisor.embed([Text(checked(text, str, "input"))], **fields)
        except SlotwiseError as error:
            error.field = error.field and error.field.removesuffix("[0]")
            raise
        return reply.vector

    flight = Flight(one, items, _IN_FLIGHT, _IN_FLIGHT)
    async with aclosing(flight.results()) as results:
        rows = [np.frombuffer(row, "<f4") async for row in results if isinstance(row, bytes)]
    vectors: Vectors = np.stack(rows) if rows else np.empty((0, 0), np.float32)
    if normalize:
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1e-12)
    return vectors.ravel() if isinstance(texts, str) else vectors
