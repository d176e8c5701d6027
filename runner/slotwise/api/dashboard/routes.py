"""/dashboard, and the state that it polls."""

from aiohttp import web

from slotwise.api.batches.dispatcher import DISPATCHER
from slotwise.api.dashboard import page
from slotwise.api.dashboard.state import snapshot
from slotwise.api.dashboard.throughput import THROUGHPUT
from slotwise.api.responses import json_response
from slotwise.api.service import SERVICE

STATE_PATH = "/dashboard/state"


async def state(request: web.Request) -> web.Response:
    app = request.app
    response = json_response(snapshot(app[SERVICE], app[THROUGHPUT], app[DISPATCHER].states))
    response.headers["Cache-Control"] = "no-store"
    return response


async def drop_slash(_: web.Request) -> web.Response:
    """The page's links are relative, so that it works under a proxy's prefix."""
    return web.Response(status=307, headers={"Location": "../dashboard"})


routes = [
    *map(page.file_route, page.FILES),
    web.get("/dashboard/", drop_slash),
    web.get(STATE_PATH, state),
]
