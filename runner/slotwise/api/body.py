"""Reads a JSON request body, whatever its Content-Type, under limits of size and time."""

import json
import math
from typing import Any, TypeVar

import anyio
import msgspec
from aiohttp import web

from slotwise.api.errors import HttpError
from slotwise_protocol.errors import SlotwiseError

T = TypeVar("T")

MAX_BODY_BYTES = 16 << 20
# Over all bodies that are on their way in.
MAX_UPLOAD_BYTES = 256 << 20
READ_TIMEOUT_S = 60.0
# Looking for the field at fault means parsing again, slowly.
_MAX_EXPLAINED_BYTES = 1 << 20


class Uploads:
    size_bytes = 0


UPLOADS = web.AppKey("uploads", Uploads)


async def read_body(request: web.Request, shape: type[T]) -> T:
    return parse_body(await read_bytes(request), shape)


def parse_body(data: bytearray, shape: type[T]) -> T:
    try:
        return msgspec.json.decode(data, type=shape)
    except msgspec.ValidationError as error:
        raise SlotwiseError.invalid(error) from None
    except RecursionError:
        raise HttpError(400, "the body is nested too deeply") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise _explain(data) or HttpError(400, f"the body is not valid JSON: {error}") from None


async def read_bytes(request: web.Request) -> bytearray:
    uploads, data = request.app[UPLOADS], bytearray()
    try:
        while max(len(data), request.content_length or 0) <= MAX_BODY_BYTES:
            if uploads.size_bytes > MAX_UPLOAD_BYTES:
                raise SlotwiseError.queue_full()
            with anyio.fail_after(READ_TIMEOUT_S):
                chunk = await request.content.readany()
            if not chunk:
                return data
            data += chunk
            uploads.size_bytes += len(chunk)
    except TimeoutError:
        raise HttpError(408, f"no more of the body came for {READ_TIMEOUT_S:.0f} s") from None
    except web.RequestPayloadError:
        raise HttpError(400, "the body does not match its stated encoding") from None
    finally:
        uploads.size_bytes -= len(data)
    raise HttpError(413, f"the body is over the limit of {MAX_BODY_BYTES:,} bytes")


def _explain(data: bytearray) -> SlotwiseError | None:
    """Python's own encoder writes NaN and lone surrogates, so its users get the field's name."""
    try:
        places: list[tuple[str, Any]] = [("", json.loads(data[:_MAX_EXPLAINED_BYTES]))]
    except (ValueError, RecursionError):
        return None
    while places:
        field, value = places.pop()
        if isinstance(value, dict):
            places += [(f"{field}.{key}".lstrip("."), item) for key, item in value.items()]
        elif isinstance(value, list):
            places += [(f"{field}[{index}]", item) for index, item in enumerate(value)]
        elif isinstance(value, float) and not math.isfinite(value):
            return _at(field, "the number must be finite")
        elif isinstance(value, str) and _printable(value) != value:
            return _at(field, "the text holds a lone surrogate, which is not valid Unicode")
    return None


def _at(field: str, cause: str) -> SlotwiseError:
    return SlotwiseError.refusal(_printable(field)[:200], cause)


def _printable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
