"""Streamed responses: no status before the first chunk, and no end without a reason."""

from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing

from aiohttp import web

from slotwise.api.errors import error_body
from slotwise_protocol.errors import SlotwiseError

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
        await response.write(first)
        try:
            async for chunk in chunks:
                await response.write(chunk)
        except SlotwiseError as error:
            request[LATE_ERROR] = error
            await response.write(frame(error_body(request.path, error)))
        return response
