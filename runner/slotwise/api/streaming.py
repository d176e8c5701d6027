"""Streamed responses: no status before the first chunk, and no end without a reason."""

from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing

import anyio
from aiohttp import web

from slotwise.api.errors import error_body
from slotwise_protocol.errors import SlotwiseError

# A client that takes nothing for this long has gone, whatever its socket says.
WRITE_TIMEOUT_S = 60.0
# For the log: how a stream ended after its status had been sent.
LATE_ERROR = web.RequestKey("late_error", SlotwiseError)


async def stream_response(
    request: web.Request,
    content_type: str,
    chunks: AsyncGenerator[bytes, None],
    frame: Callable[[object], bytes],
) -> web.StreamResponse:
    """An error before the first chunk is raised. A later one is sent, framed, as the last."""
    async with aclosing(chunks):
        first = await anext(chunks)
        response = web.StreamResponse(
            headers={
                "Content-Type": content_type,
                "Cache-Control": "no-cache",
                "X-Accel-Buffering": "no",
            }
        )
        await response.prepare(request)
        await _write(request, response, first)
        try:
            async for chunk in chunks:
                await _write(request, response, chunk)
        except SlotwiseError as error:
            request[LATE_ERROR] = error
            await _write(request, response, frame(error_body(request.path, error)))
        return response


async def _write(request: web.Request, response: web.StreamResponse, chunk: bytes) -> None:
    transport = request.transport
    # Only a write behind other unsent bytes can wait, and a timer for each token is costly.
    if transport is None or not transport.get_write_buffer_size():
        await response.write(chunk)
        return
    with anyio.move_on_after(WRITE_TIMEOUT_S):
        await response.write(chunk)
        return
    transport.abort()
    raise ConnectionResetError("the client stopped reading")
