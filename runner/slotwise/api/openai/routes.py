"""Chat completions, text completions and embeddings over HTTP."""

from contextlib import suppress

from aiohttp import web

from slotwise.api.body import read_bytes
from slotwise.api.openai import endpoints
from slotwise.api.openai.rate_limits import find_model
from slotwise.api.openai.replies import event
from slotwise.api.responses import json_response, stream_response
from slotwise.api.service import SERVICE
from slotwise.request.openai import ChatFields, EmbeddingFields
from slotwise_protocol.errors import SlotwiseError, refusal


async def respond(request: web.Request) -> web.StreamResponse:
    fields = endpoints.parse(request.path, await read_bytes(request))
    if isinstance(fields, ChatFields) and not fields.messages:
        # Curator sends this to read the model's rate limits off the refusal.
        with suppress(SlotwiseError):
            await find_model(request, fields.model)
        raise refusal("messages", "at least one message is required")
    link = request.app[SERVICE].link(request, await find_model(request, fields.model))
    if isinstance(fields, EmbeddingFields) or not fields.stream:
        return json_response(await endpoints.whole(fields, link))
    generation = await endpoints.generation(fields, link)
    with generation.submitted() as streams:
        chunks = generation.chunks(streams)
        return await stream_response(request, "text/event-stream", chunks, event)
