"""/api/pull, the only route that downloads."""

import asyncio
import hashlib
import threading
from collections.abc import AsyncGenerator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import aclosing, suppress

from aiohttp import web

from slotwise.api.body import read_body
from slotwise.api.catalog import Catalog
from slotwise.api.ollama.requests import PullRequest
from slotwise.api.responses import json_response, stream_lines
from slotwise.api.service import SERVICE, Service, check_name
from slotwise.data.rows import json_line
from slotwise.models import resolve
from slotwise.models.names import parse_hub_name
from slotwise_protocol.errors import SlotwiseError

routes = web.RouteTableDef()

MAX_DOWNLOADS = 2
MAX_PULLS = 16
_REPORT_S = 0.1
_SUCCESS = {"status": "success"}


class Pulls:
    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(MAX_DOWNLOADS)
        self._live = 0

    async def progress(self, name: str, catalog: Catalog) -> AsyncGenerator[bytes, None]:
        """Closing it stops the download."""
        if self._live == MAX_PULLS:
            raise SlotwiseError.queue_full(retry_after_s=10)
        abandoned, latest, sent = threading.Event(), b"", b""

        def note(what: str, done_bytes: int, total_bytes: int) -> None:
            nonlocal latest
            if abandoned.is_set():
                raise CancelledError
            # Nothing is said before the first file, so a wrong name still gets its status.
            if total_bytes:
                latest = _report(what, done_bytes, total_bytes)

        work = asyncio.wrap_future(self._threads.submit(resolve.pull, name, note))
        self._live += 1
        try:
            while not work.done() or latest != sent:
                await asyncio.wait([work], timeout=_REPORT_S)
                if latest != sent:
                    yield (sent := latest)
            work.result()
            catalog.forget()
        finally:
            self._live -= 1
            abandoned.set()
            work.cancel()
        yield json_line(_SUCCESS)


PULLS = web.AppKey("pulls", Pulls)


@routes.post("/api/pull")
async def pull(request: web.Request) -> web.StreamResponse:
    body = await read_body(request, PullRequest)
    name = body.model or body.name or ""
    check_name(name)
    service = request.app[SERVICE]
    local = await _is_local(service, name)
    lines = _present() if local else request.app[PULLS].progress(name, service.catalog)
    if body.stream is not False:
        return await stream_lines(request, lines)
    async with aclosing(lines):
        async for _ in lines:
            pass
    return json_response(_SUCCESS)


async def _is_local(service: Service, name: str) -> bool:
    """Applications pull their model at each start, even one that is not the hub's to update."""
    hub_name = parse_hub_name(name)
    with suppress(SlotwiseError):
        if not (hub_name and hub_name.has_host):
            return (await service.look_up(name)).source != "hub"
    return False


async def _present() -> AsyncGenerator[bytes, None]:
    yield json_line({"status": "already here, and not checked for updates"})
    yield json_line(_SUCCESS)


def _report(what: str, done_bytes: int, total_bytes: int) -> bytes:
    # Clients draw one bar for each digest.
    digest = f"sha256:{hashlib.sha256(what.encode()).hexdigest()}"
    return json_line(
        {"status": what, "digest": digest, "total": total_bytes, "completed": done_bytes}
    )
