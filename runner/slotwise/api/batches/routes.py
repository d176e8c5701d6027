"""/v1/files and /v1/batches."""

import errno
from collections.abc import Iterator
from functools import wraps
from itertools import islice
from typing import Annotated, Literal

import anyio
import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler
from anyio.to_thread import run_sync
from msgspec import Meta, Struct

from slotwise.api.batches.dispatcher import DISPATCHER
from slotwise.api.batches.inputs import receive, validate
from slotwise.api.batches.records import Batch, BatchError, BatchErrors, File, Record
from slotwise.api.batches.store import RecordError, Store, UnknownRecordError
from slotwise.api.body import read_body
from slotwise.api.openai.endpoints import ENDPOINTS
from slotwise.api.responses import json_response
from slotwise.request.openai import HttpError
from slotwise_protocol.errors import SlotwiseError, refusal

_Short = Annotated[str, Meta(max_length=512)]


class NewBatch(Struct):
    input_file_id: str
    endpoint: str
    completion_window: _Short = "24h"
    metadata: Annotated[dict[_Short, _Short], Meta(max_length=16)] | None = None


class ListQuery(Struct):
    after: str | None = None
    limit: Annotated[int, Meta(ge=1, le=10_000)] | None = None
    order: Literal["asc", "desc"] = "desc"
    purpose: str | None = None


async def add_file(request: web.Request) -> web.Response:
    return json_response((await receive(request, _store(request))).shown())


async def list_files(request: web.Request) -> web.Response:
    query = _query(request)
    files = _store(request).records(File, query.after, query.order == "desc")
    wanted = (file for file in files if query.purpose in (None, file.purpose))
    return await run_sync(_page, wanted, query.limit or 10_000)


async def show_file(request: web.Request) -> web.Response:
    file = await run_sync(_store(request).load, File, request.match_info["id"])
    return json_response(file.shown())


async def send_file(request: web.Request) -> web.FileResponse:
    store, id = _store(request), request.match_info["id"]
    await run_sync(store.load, File, id)
    # A browser must not take what someone uploaded for a page.
    headers = {"Content-Type": "application/octet-stream", "X-Content-Type-Options": "nosniff"}
    return web.FileResponse(store.content(id), headers=headers)


async def delete_file(request: web.Request) -> web.Response:
    await run_sync(_store(request).delete_file, id := request.match_info["id"])
    return json_response({"id": id, "object": "file", "deleted": True})


async def add_batch(request: web.Request) -> web.Response:
    fields, store = await read_body(request, NewBatch), _store(request)
    if fields.endpoint not in (known := [f"/v1{path}" for path in ENDPOINTS]):
        raise refusal("endpoint", f"it must be one of {', '.join(known)}")
    batch = Batch(id=Batch.new_id(), owner=store.owner, **msgspec.structs.asdict(fields))
    dispatcher, runs = request.app[DISPATCHER], False
    try:
        names = await run_sync(lambda: validate(batch, store.open_work(batch)))
        await dispatcher.bind(batch, names)
        runs = batch.live
        await run_sync(store.save, batch)
    finally:
        if not runs:
            with anyio.CancelScope(shield=True):
                await run_sync(store.close_work, batch.id)
    if not runs:
        dispatcher.states.note(batch, "ended")
    dispatcher.wake()
    return json_response(batch.shown())


async def list_batches(request: web.Request) -> web.Response:
    query = _query(request)
    batches = _store(request).records(Batch, query.after, query.order == "desc")
    return await run_sync(_page, batches, query.limit or 20)


async def show_batch(request: web.Request) -> web.Response:
    batch = await run_sync(_store(request).load, Batch, request.match_info["id"])
    if batch.status == "in_progress" and (
        error := await request.app[DISPATCHER].missing_model(batch)
    ):
        batch.errors = BatchErrors([BatchError(error.code, error.message, "model")])
    return json_response(batch.shown())


async def cancel_batch(request: web.Request) -> web.Response:
    store, id = _store(request), request.match_info["id"]
    await run_sync(store.ask_to_cancel, id)
    batch = await run_sync(store.load, Batch, id)
    if not batch.cancelling_at:
        raise HttpError(400, f"the batch has {batch.status}, so it cannot be cancelled")
    request.app[DISPATCHER].resume(id)
    return json_response(batch.shown())


def _store(request: web.Request) -> Store:
    return request.app[DISPATCHER].store


def _query(request: web.Request) -> ListQuery:
    try:
        return msgspec.convert(dict(request.query), ListQuery, strict=False)
    except msgspec.ValidationError as error:
        raise SlotwiseError.invalid(error) from None


def _page(records: Iterator[Record], limit: int) -> web.Response:
    data = [record.shown() for record in islice(records, limit)]
    first, last = (data[0]["id"], data[-1]["id"]) if data else (None, None)
    more = next(records, None) is not None
    return json_response(
        {"object": "list", "data": data, "first_id": first, "last_id": last, "has_more": more}
    )


def _with_statuses(handler: Handler) -> Handler:
    @wraps(handler)
    async def handle(request: web.Request) -> web.StreamResponse:
        try:
            return await handler(request)
        except RecordError as error:
            status = 404 if isinstance(error, UnknownRecordError) else 422
            raise HttpError(status, str(error)) from None
        except ConnectionError:
            raise
        except OSError as error:
            full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
            message = f"cannot use the data folder (--data-dir): {error.strerror or error}"
            raise HttpError(507 if full else 500, message) from None

    return handle


routes = [
    route(path, _with_statuses(handler))
    for route, path, handler in (
        (web.post, "/v1/files", add_file),
        (web.get, "/v1/files", list_files),
        (web.get, "/v1/files/{id}", show_file),
        (web.get, "/v1/files/{id}/content", send_file),
        (web.delete, "/v1/files/{id}", delete_file),
        (web.post, "/v1/batches", add_batch),
        (web.get, "/v1/batches", list_batches),
        (web.get, "/v1/batches/{id}", show_batch),
        (web.post, "/v1/batches/{id}/cancel", cancel_batch),
    )
]
