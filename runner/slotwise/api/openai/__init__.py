"""The OpenAI dialect. docs/openai-api.md is its manual."""

from aiohttp import web

from slotwise.api.openai import models, routes
from slotwise.api.openai.endpoints import ENDPOINTS
from slotwise.api.openai.rate_limits import add_rate_limits


def install(app: web.Application) -> None:
    # llama-server has each route under both names.
    for prefix in ("/v1", ""):
        for path in ENDPOINTS:
            app.router.add_post(prefix + path, routes.respond)
        app.router.add_get(f"{prefix}/models", models.list_models)
        app.router.add_get(f"{prefix}/models/{{name:.+}}", models.show_model)
    app.on_response_prepare.append(add_rate_limits)
