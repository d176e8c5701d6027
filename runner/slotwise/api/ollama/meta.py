"""The routes by which clients recognize Ollama, and those that slotwise lacks."""

from importlib.metadata import version as installed_version

from aiohttp import web

from slotwise.api.responses import json_response
from slotwise.request.openai import HttpError

routes = web.RouteTableDef()

# Clients compare it with Ollama's releases, so slotwise's own number would turn them away.
API_VERSION = "0.24.0"
_VERSION = {"version": API_VERSION, "slotwise": installed_version("slotwise")}

_READ_ONLY = "it reads Ollama's store but never changes it. Use the `ollama` command"
_UNSUPPORTED = ("create", "copy", "delete", "push", "blobs")


@routes.get("/")
async def root(request: web.Request) -> web.Response:
    return web.Response(text="Ollama is running")  # Clients look for these very words.


@routes.get("/api/version")
async def version(request: web.Request) -> web.Response:
    return json_response(_VERSION)


@routes.route("*", "/api/blobs/{digest}")
@routes.route("*", f"/api/{{route:{'|'.join(_UNSUPPORTED)}}}")
async def unsupported(request: web.Request) -> web.Response:
    route = request.match_info.get("route", "blobs")
    # Not 404, which clients take to mean that the model must be pulled.
    raise HttpError(400, f"slotwise has no /api/{route}: {_READ_ONLY}")
