"""Ollama's API."""

from aiohttp import web

from slotwise.api.ollama import embed, generate, models, pull


def install(app: web.Application) -> None:
    app[pull.PULLS] = pull.Pulls()
    app.add_routes([*generate.routes, *embed.routes, *models.routes, *pull.routes])
