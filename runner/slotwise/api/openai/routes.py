"""The OpenAI routes: completions, embeddings and the list of models, which loads none."""

from contextlib import suppress

from aiohttp import web

from slotwise.api.body import read_bytes
from slotwise.api.openai import endpoints
from slotwise.api.openai.rate_limits import add_rate_limits, find_model
from slotwise.api.openai.replies import event
from slotwise.api.responses import json_response, stream_response
from slotwise.api.service import SERVICE
from slotwise.models.installed import Installed
from slotwise.request.openai import ChatFields, EmbeddingFields
from slotwise_protocol.errors import SlotwiseError, refusal


def install(app: web.Application) -> None:
    # llama-server has each route under both names.
    for prefix in ("/v1", ""):
        for path in endpoints.ENDPOINTS:
            app.router.add_post(prefix + path, respond)
        app.router.add_get(f"{prefix}/models", list_models)
        app.router.add_get(f"{prefix}/models/{{name:.+}}", show_model)
    app.on_response_prepare.append(add_rate_limits)


async def respond(request: web.Request) -> web.StreamResponse:
    fields = endpoints.parse(request.path, await read_bytes(request))
    if isinstance(fields, ChatFields) and not fields.messages:
        # Curator sends this to read the model's rate limits off the refusal.
        with suppress(SlotwiseError):
            await find_model(request, fields.model)
        raise refusal("messages", "at least one message is required")
    client = request.app[SERVICE].client(request, await find_model(request, fields.model))
    if isinstance(fields, EmbeddingFields) or not fields.stream:
        return json_response(await endpoints.whole(fields, client))
    generation = await endpoints.generation(fields, client)
    with generation.submitted() as streams:
        chunks = generation.chunks(streams)
        return await stream_response(request, "text/event-stream", chunks, event)


async def list_models(request: web.Request) -> web.Response:
    service = request.app[SERVICE]
    models = {model.name: model for model in await service.models()}
    if served := service.config.served:
        # The path that the model was served by is an alias too, but no name to offer.
        models |= {name: served for name in service.config.aliases if not name.endswith(".gguf")}
    data = [_describe(name, model) for name, model in models.items()]
    return json_response({"object": "list", "data": data})


async def show_model(request: web.Request) -> web.Response:
    name = request.match_info["name"]
    return json_response(_describe(name, await find_model(request, name)))


def _describe(name: str, model: Installed) -> dict[str, object]:
    created = int(model.modified.timestamp())
    return {"id": name, "object": "model", "created": created, "owned_by": "slotwise"}
