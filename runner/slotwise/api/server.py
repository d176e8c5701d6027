"""Listens, serves and, on SIGTERM, drains."""

import logging
import resource
import signal
from collections.abc import AsyncIterator

import anyio
from aiohttp import web

from slotwise.api.app import create_app
from slotwise.api.config import ServerConfig
from slotwise.api.guard import is_loopback
from slotwise.api.service import Service
from slotwise.supervisor.fleet import Fleet
from slotwise_protocol.errors import ErrorCode, SlotwiseError

log = logging.getLogger(__name__)

LISTEN_BACKLOG = 8192
MAX_OPEN_FILES = 65_536
# For the last responses to go out, once no request is left.
_FLUSH_S = 5.0
_DRAIN_POLL_S = 0.05


async def serve(config: ServerConfig) -> None:
    if not (config.api_key or config.no_auth or is_loopback(config.host)):
        raise SlotwiseError(
            ErrorCode.INVALID_REQUEST,
            f"on {config.host or 'every address'}, anyone who can reach this machine could use "
            "the server. Set --api-key, or say --no-auth",
        )
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    most = MAX_OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, MAX_OPEN_FILES)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, hard))

    failure: OSError | SlotwiseError | None = None
    with anyio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:
        async with anyio.create_task_group() as runners:
            service = Service(config, Fleet(runners, config.settings, config.max_models))
            http = web.AppRunner(
                create_app(service),
                access_log=None,
                handler_cancellation=True,
                shutdown_timeout=_FLUSH_S,
            )
            await http.setup()
            try:
                await _listen(http, config)
                failure = await _until_stopped(service, signals)
            except OSError as error:
                failure = error
            service.draining = True
            # Requests that are still live end with an error, which their handlers then send.
            runners.cancel_scope.cancel()
        await http.cleanup()
    if failure:
        raise failure


async def _listen(http: web.AppRunner, config: ServerConfig) -> None:
    try:
        await web.TCPSite(http, config.host, config.port, backlog=LISTEN_BACKLOG).start()
    except OSError as error:
        way_out = "Stop the server that is there, or choose another --port"
        raise OSError(f"cannot listen: {error.strerror}. {way_out}") from None
    host, port = http.addresses[0][:2]
    log.info("listening on http://%s:%d", f"[{host}]" if ":" in host else host, port)


async def _until_stopped(service: Service, signals: AsyncIterator[int]) -> SlotwiseError | None:
    failure = None

    async def load_served() -> None:
        nonlocal failure
        if served := service.config.served:
            try:
                info = await service.supervisor(served).loaded()
                log.info("%s is ready: window %d, pool %d", served.name, info.window, info.pool)
            except SlotwiseError as error:
                failure = error
                tasks.cancel_scope.cancel()

    async def drain() -> None:
        service.draining = True
        log.info("draining; send the signal again to stop at once")
        with anyio.move_on_after(service.config.drain_s):
            while any(resident.busy for resident in service.fleet.residents):
                await anyio.sleep(_DRAIN_POLL_S)
        tasks.cancel_scope.cancel()

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(load_served)
        if await anext(signals) == signal.SIGTERM:
            tasks.start_soon(drain)
            await anext(signals)
        tasks.cancel_scope.cancel()
    return failure
