"""An error as its caller's dialect words it."""

import math

from aiohttp import web

from slotwise.api.responses import json_response
from slotwise_protocol.errors import ErrorCode, SlotwiseError

# What will fail again is a 4xx, since clients retry a 5xx.
_STATUSES = {
    ErrorCode.INVALID_REQUEST: 400,
    ErrorCode.CONTEXT_LENGTH_EXCEEDED: 400,
    ErrorCode.TEMPLATE_ERROR: 400,
    ErrorCode.BAD_MODEL: 400,
    ErrorCode.MODEL_NOT_FOUND: 404,
    ErrorCode.RUNNER_DIED: 422,
    ErrorCode.QUEUE_FULL: 429,
    ErrorCode.LOAD_FAILED: 503,
    ErrorCode.UNAVAILABLE: 503,
}
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class HttpError(SlotwiseError):
    """A refusal that has to do with HTTP itself."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(ErrorCode.INVALID_REQUEST, message)
        self.status = status


def speaks_ollama(path: str) -> bool:
    return path.startswith("/api/")


def error_status(path: str, error: SlotwiseError) -> int:
    if isinstance(error, HttpError):
        return error.status
    if error.code == ErrorCode.QUEUE_FULL and speaks_ollama(path):
        return 503
    return _STATUSES.get(error.code, 500)


def error_body(path: str, error: SlotwiseError) -> dict[str, object]:
    if speaks_ollama(path):
        return {"error": error.message}
    status = error_status(path, error)
    kind = _TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    code = "invalid_api_key" if status == 401 else error.code
    return {"error": {"message": error.message, "type": kind, "param": error.field, "code": code}}


def error_response(path: str, error: SlotwiseError) -> web.Response:
    response = json_response(error_body(path, error), error_status(path, error))
    if response.status in (429, 503):
        response.headers["Retry-After"] = str(math.ceil(error.retry_after_s or 1))
    elif response.status == 401:
        response.headers["WWW-Authenticate"] = "Bearer"
    return response
