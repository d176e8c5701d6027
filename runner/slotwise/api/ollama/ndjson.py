"""Responses of one JSON object a line."""

from collections.abc import AsyncGenerator

from aiohttp import web

from slotwise.api.streaming import stream_response
from slotwise.jobs.rows import json_line


async def stream_lines(
    request: web.Request, lines: AsyncGenerator[bytes, None]
) -> web.StreamResponse:
    return await stream_response(request, "application/x-ndjson", lines, json_line)
