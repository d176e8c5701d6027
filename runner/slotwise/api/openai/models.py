"""/v1/models. Neither route loads a model."""

from aiohttp import web

from slotwise.api.openai.rate_limits import find_model
from slotwise.api.responses import json_response
from slotwise.api.service import SERVICE
from slotwise.models.installed import Installed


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
