"""/api/embed, and /api/embeddings before it. With nothing to embed, both load or unload."""

import time
from array import array
from typing import Annotated

from aiohttp import web
from msgspec import Meta

from slotwise.api.body import read_body
from slotwise.api.ollama.generate import load_or_unload
from slotwise.api.ollama.requests import ModelRequest
from slotwise.api.responses import json_response
from slotwise.api.service import SERVICE
from slotwise.models.installed import Installed
from slotwise.request.vectors import MAX_INPUTS, as_json, unit_vectors
from slotwise_protocol.messages import Embedded
from slotwise_protocol.request import Count, Text

routes = web.RouteTableDef()


class EmbedRequest(ModelRequest, kw_only=True):
    input: str | Annotated[list[str], Meta(max_length=MAX_INPUTS)] | None = None
    dimensions: Count | None = None


class LegacyRequest(ModelRequest, kw_only=True):
    prompt: str | None = None


@routes.post("/api/embed")
async def embed(request: web.Request) -> web.Response:
    began_ns, body = time.monotonic_ns(), await read_body(request, EmbedRequest)
    model = await request.app[SERVICE].find(body.model)
    if isinstance(body.input, list):
        inputs = {f"input[{at}]": Text(text) for at, text in enumerate(body.input)}
    else:
        inputs = {"input": Text(body.input)} if body.input else {}
    replies = await _embedded(request, body, model, inputs)
    return json_response(
        {
            "model": body.model or model.name,
            "embeddings": list(map(as_json, await unit_vectors(replies, body.dimensions))),
            "total_duration": time.monotonic_ns() - began_ns,
            "prompt_eval_count": sum(reply.prompt_tokens for reply in replies),
            "truncated_tokens": sum(reply.truncated_tokens for reply in replies),
        }
    )


@routes.post("/api/embeddings")
async def legacy(request: web.Request) -> web.Response:
    body = await read_body(request, LegacyRequest)
    model = await request.app[SERVICE].find(body.model)
    inputs = {"prompt": Text(body.prompt)} if body.prompt else {}
    replies = await _embedded(request, body, model, inputs)
    # As in Ollama, this route does not normalise.
    vector = array("f", replies[0].vector).tolist() if replies else []
    cut = sum(reply.truncated_tokens for reply in replies)
    return json_response({"embedding": vector, "truncated_tokens": cut})


async def _embedded(
    request: web.Request, body: ModelRequest, model: Installed, inputs: dict[str, Text]
) -> list[Embedded]:
    client = request.app[SERVICE].client(request, model, body.keep_alive_s)
    options = body.options_for(client.defaults)
    if not inputs:
        await load_or_unload(request, model, body.keep_alive_s)
        return []
    return await client.embed(inputs, options)
