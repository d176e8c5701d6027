"""Ollama's API."""

from aiohttp import web

from slotwise.api.ollama import generate, meta, models, pull
from slotwise.api.ollama.facts import FACTS, FactsCache


def install(app: web.Application) -> None:
    app[FACTS] = FactsCache()
    app[pull.PULLS] = pull.Pulls()
    app.add_routes([*meta.routes, *generate.routes, *models.routes, *pull.routes])
