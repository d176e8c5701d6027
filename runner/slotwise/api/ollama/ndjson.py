"""Responses of one JSON object a line."""

from collections.abc import AsyncGenerator

import msgspec
from aiohttp import web

from slotwise.api.streaming import stream_response


def line(body: object) -> bytes:
    return msgspec.json.encode(body) + b"\n"


async def stream_lines(
    request: web.Request, lines: AsyncGenerator[bytes, None]
) -> web.StreamResponse:
    return await stream_response(request, "application/x-ndjson", lines, line)
