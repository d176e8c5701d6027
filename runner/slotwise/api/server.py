"""Listens, serves and, on SIGTERM, drains."""

import ctypes
import gc
import logging
import resource
import signal
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from socket import socket
from typing import NoReturn

import anyio
from aiohttp import web
from aiohttp.http import HttpProcessingError

from slotwise.api.app import create_app
from slotwise.api.batches.dispatcher import DISPATCHER, Dispatcher
from slotwise.api.connection import Acceptor, listen
from slotwise.api.dashboard.throughput import THROUGHPUT
from slotwise.api.guard import is_loopback
from slotwise.api.model_client import ModelClient
from slotwise.api.output_limits import limit_output
from slotwise.api.service import ServerConfig, Service
from slotwise.supervisor.manager import ModelManager
from slotwise_protocol.errors import ErrorCode, SlotwiseError

log = logging.getLogger(__name__)

MAX_OPEN_FILES = 65_536
# Of those, for runners' pipes, models and batches: clients never get them.
RESERVED_FILES = 128
_RETRY_S = 1.0
# For the last responses to go out, once no request is left.
_FLUSH_S = 5.0
_DRAIN_POLL_S = 0.05

_CHECK_S = 1.0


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

    logging.getLogger("aiohttp.server").addFilter(_without_the_request)
    listeners = listen(config.host, config.port)
    with anyio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:
        async with anyio.create_task_group() as tasks:
            service = Service(config, ModelManager(tasks, config.settings, config.max_models))
            http = web.AppRunner(
                create_app(service),
                access_log=None,
                handler_cancellation=True,
                shutdown_timeout=_FLUSH_S,
            )
            await http.setup()
            assert http.server
            acceptor = Acceptor(http.server, max(most - RESERVED_FILES, most // 2))
            for listener in listeners:
                tasks.start_soon(_admit, acceptor, listener)
            batches = http.app[DISPATCHER]
            for background_task in (
                batches.run,
                http.app[THROUGHPUT].run,
                partial(manage_heap, partial(_is_busy, service)),
                partial(limit_output, acceptor.connections),
            ):
                tasks.start_soon(restart_on_error, background_task)
            _log_addresses(*listeners[0].getsockname()[:2])
            failure = await _until_stopped(service, batches, signals)
            service.draining = True
            # Requests that are still live end with an error, which their handlers then send.
            tasks.cancel_scope.cancel()
        await http.cleanup()
    if failure:
        raise failure


async def restart_on_error(background_task: Callable[[], Awaitable[object]]) -> None:
    """Starts it again after an error, which would otherwise end the server."""
    while True:
        try:
            await background_task()
            return
        except Exception:
            log.exception("a background task failed, and starts again")
            await anyio.sleep(_RETRY_S)


async def _admit(acceptor: Acceptor, listener: socket) -> None:
    with listener:
        await restart_on_error(partial(acceptor.admit, listener))


def _log_addresses(host: str, port: int) -> None:
    name = f"[{host}]" if ":" in host else host
    log.info("listening on http://%s:%d", name, port)
    # Browsers refuse to open the address that stands for all.
    name = "localhost" if host in ("0.0.0.0", "::") else name
    log.info("the dashboard is at http://%s:%d/dashboard", name, port)


def _is_busy(service: Service) -> bool:
    return bool(service.open_posts) or any(resident.busy for resident in service.manager.residents)


def _without_the_request(record: logging.LogRecord) -> bool:
    """aiohttp logs malformed HTTP with a traceback that quotes it, prompt and all."""
    if record.exc_info and isinstance(record.exc_info[1], HttpProcessingError):
        record.msg, record.args, record.exc_info = "refused a request that is not HTTP", (), None
    return True


async def _until_stopped(
    service: Service, batches: Dispatcher, signals: AsyncIterator[int]
) -> SlotwiseError | None:
    failure = None

    async def load_served() -> None:
        nonlocal failure
        if served := service.config.served:
            try:
                info = await ModelClient(served, partial(service.supervisor, served)).loaded()
                log.info("%s is ready: window %d, pool %d", served.name, info.window, info.pool)
            except SlotwiseError as error:
                failure = error
                tasks.cancel_scope.cancel()

    async def drain() -> None:
        service.draining = True
        batches.stop()
        log.info("draining; send the signal again to stop at once")
        with anyio.move_on_after(service.config.drain_s):
            while _is_busy(service):
                await anyio.sleep(_DRAIN_POLL_S)
        tasks.cancel_scope.cancel()

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(load_served)
        if await anext(signals) == signal.SIGTERM:
            tasks.start_soon(drain)
            await anext(signals)
        tasks.cancel_scope.cancel()
    return failure


async def manage_heap(is_busy: Callable[[], bool]) -> NoReturn:
    """Keeps the collector's pauses short under load, and hands memory back after it."""
    # A full collection walks every waiting request, and by default a burst causes many.
    gc.freeze()
    # The young generations stay small, since /health waits for their collections too.
    gc.set_threshold(4000, 2, 80)
    trim = getattr(ctypes.CDLL(None), "malloc_trim", lambda _: 0)
    was_busy = False
    while True:
        await anyio.sleep(_CHECK_S)
        if was_busy and not is_busy():
            _forget_names()
            gc.collect()
            trim(0)
        was_busy = is_busy()


def _forget_names() -> None:
    """Python caches the attribute names that C code looks up, and each pins a megabyte of heap."""
    if sys.version_info >= (3, 13):
        sys._clear_internal_caches()
    else:
        sys._clear_type_cache()
