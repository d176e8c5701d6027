"""The routes, and what happens around every request: the guard, errors and the log line."""

import asyncio
import logging
import time

from aiohttp import web
from aiohttp.typedefs import Handler

from slotwise.api import job_calls, ollama, rerank, status, tokenizer
from slotwise.api.anthropic import routes as anthropic
from slotwise.api.batches import routes as batches
from slotwise.api.batches.dispatcher import DISPATCHER, Dispatcher
from slotwise.api.body import BODY_BUDGET, BodyBudget
from slotwise.api.connection import CONNECTION, Connection
from slotwise.api.dashboard import routes as dashboard
from slotwise.api.dashboard.throughput import THROUGHPUT, Throughput
from slotwise.api.guard import GUARD, Guard
from slotwise.api.openai import routes as openai
from slotwise.api.responses import LATE_ERROR, error_response
from slotwise.api.service import SERVICE, USAGE, Service
from slotwise.request.openai import HttpError
from slotwise_protocol.errors import ErrorCode, SlotwiseError

log = logging.getLogger(__name__)

# nginx's number for a client that left, which Ollama uses too.
_CLIENT_LEFT = 499
_MAX_LOGGED_PATH = 100
_POLLED_PATHS = ("/health", "/metrics", dashboard.STATE_PATH)


def create_app(service: Service) -> web.Application:
    app = web.Application(middlewares=[_middleware])
    app[SERVICE] = service
    app[GUARD] = Guard(service.config)
    app[BODY_BUDGET] = BodyBudget()
    app[DISPATCHER] = Dispatcher(service)
    app[THROUGHPUT] = Throughput(service.manager)
    app.on_response_prepare.extend([_allow_origin, _close_if_crowded])
    app.add_routes([*status.routes, *tokenizer.routes, *batches.routes, *dashboard.routes])
    app.add_routes([*anthropic.routes, *rerank.routes])
    openai.install(app)
    ollama.install(app)
    job_calls.install(app)
    return app


@web.middleware
async def _middleware(request: web.Request, handler: Handler) -> web.StreamResponse:
    began, code, outcome = time.monotonic(), _CLIENT_LEFT, None
    try:
        with _connection(request).answering():
            response = await _respond(request, handler)
        code, outcome = response.status, request.get(LATE_ERROR)
    except SlotwiseError as error:
        response = error_response(request, error)
        code, outcome = response.status, error
    except ConnectionError:
        raise asyncio.CancelledError from None
    finally:
        request.app[BODY_BUDGET].release(request)
        _record(request, code, outcome, time.monotonic() - began)
        _drop_tracebacks(outcome)
    return response


def _drop_tracebacks(error: BaseException | None) -> None:
    """Their frames hold the body, in a cycle that only a rare full collection would free."""
    while error:
        error.__traceback__, error = None, error.__context__


def _connection(request: web.Request) -> Connection:
    connection = request.transport and request.transport.get_protocol()
    if not isinstance(connection, Connection):
        raise ConnectionResetError
    request[CONNECTION] = connection
    return connection


async def _respond(request: web.Request, handler: Handler) -> web.StreamResponse:
    request.app[GUARD].check(request)
    if request.method == "OPTIONS":
        return web.Response(status=204)
    service = request.app[SERVICE]
    if service.draining and request.method == "POST":
        raise SlotwiseError(ErrorCode.UNAVAILABLE, "the server is shutting down")
    service.open_posts += request.method == "POST"
    try:
        return await handler(request)
    except web.HTTPException as refusal:
        place = f"{request.method} {request.rel_url.raw_path!a}"
        raise HttpError(refusal.status, f"{refusal.reason}: {place}") from None
    except (SlotwiseError, ConnectionError):
        raise
    except Exception as bug:
        log.exception("internal error")
        if request.writer.output_size:
            # Half a response is out. Only a broken connection says that it is not whole.
            raise ConnectionResetError from None
        raise SlotwiseError(ErrorCode.INTERNAL_ERROR, f"internal error: {bug!r}") from None
    finally:
        service.open_posts -= request.method == "POST"


def _record(request: web.Request, code: int, error: SlotwiseError | None, took_s: float) -> None:
    """Logs no query, and no message but an error's code: both can hold a prompt."""
    resource = request.match_info.route.resource
    route = resource.canonical if resource else "-"
    metrics = request.app[SERVICE].metrics
    metrics.responses.labels(route, code).inc()
    if error and error.code == ErrorCode.QUEUE_FULL:
        metrics.refused_at = time.monotonic()
    if route in _POLLED_PATHS:
        return
    path = route if resource else ascii(request.rel_url.raw_path[:_MAX_LOGGED_PATH])
    line = f"{request.remote} {request.method} {path} {code} {took_s:.3f}s"
    if USAGE in request:
        line += " model={} prompt_tokens={} output_tokens={}".format(*request[USAGE])
    log.info("%s", f"{line} error={error.code}" if error else line)


async def _close_if_crowded(request: web.Request, response: web.StreamResponse) -> None:
    """Clients that kept their connections busy would otherwise shut out those that have none."""
    if CONNECTION in request and request[CONNECTION].acceptor.crowded:
        response.force_close()
        response.headers["Connection"] = "close"


async def _allow_origin(request: web.Request, response: web.StreamResponse) -> None:
    origin = request.headers.get("Origin")
    if origin and request.app[GUARD].origin_allowed(origin):
        asked = request.headers.get("Access-Control-Request-Headers", "")
        response.headers.update(
            {
                "Access-Control-Allow-Origin": origin,
                "Access-Control-Allow-Methods": "GET, POST, DELETE",
                "Access-Control-Allow-Headers": asked,
                "Access-Control-Expose-Headers": "*",
                "Vary": "Origin",
            }
        )
