"""Runs a request's prompts as one: all are admitted or none, and one failing ends the rest."""

import asyncio
from collections.abc import AsyncGenerator, Mapping
from contextlib import ExitStack, aclosing

from aiohttp import web

from slotwise.api.openai.refusals import refusal, renamed
from slotwise.api.openai.replies import DONE, Reply, event
from slotwise.api.responses import json_response
from slotwise.api.service import SERVICE
from slotwise.api.streaming import stream_response
from slotwise.models.installed import Installed
from slotwise.supervisor.stream import Stream
from slotwise_protocol.errors import ErrorCode, SlotwiseError
from slotwise_protocol.request import Options, Prompt


async def respond(
    request: web.Request,
    model: Installed,
    prompts: Mapping[str, Prompt],
    options: Options,
    reply: Reply,
) -> web.StreamResponse:
    """`prompts` holds each under the name that its caller knows it by."""
    service = request.app[SERVICE]
    streams: list[Stream] = []
    with ExitStack() as live:
        try:
            for prompt in prompts.values():
                submit = service.generate(request, model, prompt, options, streamed=reply.streamed)
                streams.append(live.enter_context(submit))
        except SlotwiseError as error:
            full = error.code == ErrorCode.QUEUE_FULL
            if full and len(service.supervisor(model).backlog.calls) == len(streams):
                # A retry could not help.
                raise refusal("prompt", "these prompts overfill even an empty queue") from None
            raise
        try:
            if reply.streamed:
                chunks = _chunks(streams, reply)
                return await stream_response(request, "text/event-stream", chunks, event)
            answers = await asyncio.gather(*(stream.answer() for stream in streams))
            return json_response(reply.whole(answers, streams))
        except SlotwiseError as error:
            failed = (name for name, s in zip(prompts, streams, strict=True) if s.error is error)
            raise renamed(error, {"prompt": next(failed, "prompt")}) from None


async def _chunks(streams: list[Stream], reply: Reply) -> AsyncGenerator[bytes, None]:
    if len(streams) == 1:
        stream = streams[0]
        async for delta in stream:
            if chunk := reply.chunk(delta.choice, delta, stream.truncated_tokens):
                yield chunk
    else:
        async with aclosing(_interleaved(streams, reply)) as chunks:
            async for chunk in chunks:
                yield chunk
    yield reply.usage_chunk(streams) + DONE if reply.include_usage else DONE


async def _interleaved(streams: list[Stream], reply: Reply) -> AsyncGenerator[bytes, None]:
    """Holds the first chunks until every prompt is accepted, so that any refusal is a status."""
    # Bounded, so that a slow reader's deltas stay where their limit is kept.
    queue: asyncio.Queue[bytes | Exception | None] = asyncio.Queue(len(streams))

    async def read(stream: Stream, first_index: int) -> None:
        try:
            async for delta in stream:
                index = first_index + delta.choice
                if chunk := reply.chunk(index, delta, stream.truncated_tokens):
                    await queue.put(chunk)
            await queue.put(None)
        except Exception as error:
            await queue.put(error)

    # Plain tasks, as a task group may not span a yield.
    readers = [asyncio.create_task(read(s, at * s.options.n)) for at, s in enumerate(streams)]
    held, unfinished, accepted = bytearray(), len(streams), False
    try:
        while unfinished:
            item = await queue.get()
            if isinstance(item, Exception):
                raise item
            if item is None:
                unfinished -= 1
                continue
            held += item
            if accepted := accepted or all(stream.prompt for stream in streams):
                yield bytes(held)
                held.clear()
    finally:
        for reader in readers:
            reader.cancel()
