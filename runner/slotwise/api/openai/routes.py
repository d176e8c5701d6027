"""The OpenAI routes: those of `endpoints`, and the list of models, which loads none."""

from contextlib import suppress

from aiohttp import web

from slotwise.api.body import read_bytes
from slotwise.api.openai import endpoints
from slotwise.api.openai.rate_limits import add_rate_limits, find_model
from slotwise.api.responses import json_response, speaks_anthropic
from slotwise.api.service import SERVICE
from slotwise.models.installed import Installed
from slotwise.request.openai import ChatFields, EmbeddingFields, HttpError, Json
from slotwise_protocol.errors import SlotwiseError, refusal


def install(app: web.Application) -> None:
    # llama-server has each route under both names.
    for prefix in ("/v1", ""):
        for path in endpoints.ENDPOINTS:
            app.router.add_post(prefix + path, respond)
        app.router.add_route("*", f"{prefix}/responses/{{id:resp_.+}}", refuse_stored)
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
    if isinstance(fields, EmbeddingFields):
        return json_response(await endpoints.embeddings(fields, client))
    return await (await endpoints.generation(fields, client)).respond(request)


async def refuse_stored(request: web.Request) -> web.Response:
    raise HttpError(404, "responses are not stored here: keep the one that you were sent")


async def list_models(request: web.Request) -> web.Response:
    service = request.app[SERVICE]
    models = {model.name: model for model in await service.models()}
    if served := service.config.served:
        # The path that the model was served by is an alias too, but no name to offer.
        models |= {name: served for name in service.config.aliases if not name.endswith(".gguf")}
    data = [_describe(request, name, model) for name, model in models.items()]
    page: Json = {"object": "list", "data": data}
    if speaks_anthropic(request):
        ends = [each["id"] for each in data] or [None]
        page |= {"has_more": False, "first_id": ends[0], "last_id": ends[-1]}
    return json_response(page)


async def show_model(request: web.Request) -> web.Response:
    name = request.match_info["name"]
    return json_response(_describe(request, name, await find_model(request, name)))


def _describe(request: web.Request, name: str, model: Installed) -> Json:
    """Anthropic's API has the same two routes."""
    if speaks_anthropic(request):
        shown = {"display_name": name, "created_at": model.modified, "lifecycle": "active"}
        return {"id": name, "type": "model", **shown}
    created = int(model.modified.timestamp())
    return {"id": name, "object": "model", "created": created, "owned_by": "slotwise"}
