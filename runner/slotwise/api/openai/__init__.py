"""The OpenAI dialect. docs/openai-api.md is its manual."""

from aiohttp import web

from slotwise.api.openai import chat, completions, models
from slotwise.api.openai.rate_limits import add_rate_limits


def install(app: web.Application) -> None:
    # llama-server has each route under both names.
    for prefix in ("/v1", ""):
        app.router.add_post(f"{prefix}/chat/completions", chat.complete)
        app.router.add_post(f"{prefix}/completions", completions.complete)
        app.router.add_get(f"{prefix}/models", models.list_models)
        app.router.add_get(f"{prefix}/models/{{name:.+}}", models.show_model)
    app.on_response_prepare.append(add_rate_limits)
