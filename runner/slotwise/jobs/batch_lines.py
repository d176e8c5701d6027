"""OpenAI's batch lines, `{custom_id, method, url, body}`, and the result lines that answer them."""

import secrets
from collections.abc import Iterable, Iterator
from contextlib import suppress
from hashlib import blake2b
from typing import Any, NamedTuple

import msgspec
from msgspec import Raw

from slotwise.jobs.rows import Row, RowError, decode_columns, excerpt, json_line, refusal
from slotwise.jobs.task import Result

Json = dict[str, Any]


class Line(msgspec.Struct):
    url: str
    body: Raw
    method: str = "POST"

    @classmethod
    def of(cls, row: Row) -> "Line":
        if row.broken:
            raise RowError("broken_row", row.broken)
        try:
            line = msgspec.json.decode(row.source, type=cls)
        except msgspec.ValidationError as error:
            raise RowError("bad_column", str(error)) from None
        if line.method.upper() != "POST":
            raise RowError("bad_column", f"method: only POST is run, not {excerpt(line.method)}")
        if memoryview(line.body)[0] != ord("{"):
            raise RowError("bad_column", "body: a JSON object is required")
        return line

    def field(self, name: str) -> object:
        """Unchecked: judging the body is the endpoint's work."""
        return _value(decode_columns(self.body), name)

    @property
    def model(self) -> str:
        return name if isinstance(name := self.field("model"), str) else ""

    @property
    def choices(self) -> int:
        """The places that it takes in a model's queue."""
        embeds = self.url.endswith("/embeddings")
        prompts, n = self.field("input" if embeds else "prompt"), self.field("n")
        several = isinstance(prompts, list) and prompts and not isinstance(prompts[0], int)
        count = len(prompts) if several and isinstance(prompts, list) else 1
        return count * (n if isinstance(n, int) and n > 0 and not embeds else 1)


class IdFault(NamedTuple):
    code: str
    message: str


class Ids:
    """Results are matched by `custom_id`, so one that is missing or repeated spoils the file."""

    def __init__(self) -> None:
        self._positions: dict[bytes, int] = {}

    def fault(self, row: Row) -> IdFault | None:
        if row.broken:
            return None
        name = _value(row.columns, "custom_id")
        if not name or not isinstance(name, str):
            message = f"row {row.position} needs a custom_id, as text"
            return IdFault("missing_required_parameter", message)
        key = blake2b(name.encode(), digest_size=12).digest()
        if (first := self._positions.setdefault(key, row.position)) != row.position:
            message = f"row {row.position} repeats the custom_id {excerpt(name)} of row {first}"
            return IdFault("duplicate_custom_id", message)
        return None

    def checked(self, rows: Iterable[Row]) -> Iterator[Row]:
        for row in rows:
            if fault := self.fault(row):
                raise refusal(fault.message)
            yield row


def is_batch_line(row: Row) -> bool:
    url, body = _value(row.columns, "url"), _value(row.columns, "body")
    return isinstance(url, str) and url.startswith("/") and isinstance(body, dict)


def answered(row: Row, status: int, body: Json, error: Json | None = None) -> Result:
    key = secrets.token_hex(12)
    line = {
        "id": f"batch_req_{key}",
        "custom_id": row.columns.get("custom_id"),
        "response": {"status_code": status, "request_id": f"req_{key}", "body": body},
        "error": error,
    }
    lines = json_line(line)
    if status == 200:
        usage = body["usage"]
        return Result(lines, usage["prompt_tokens"], usage.get("completion_tokens", 0))
    cause, message = str(body["error"]["code"]), body["error"]["message"]
    place = f"row {row.position}: "
    by_chance = status >= 500 or cause == "runner_died"
    return Result(lines, 0, 0, cause, place + message.removeprefix(place), by_chance)


def not_run(row: Row, error: RowError, status: int = 400) -> Result:
    detail = {"code": error.cause, "message": f"row {row.position}: {error}"}
    body = {"error": detail | {"type": "invalid_request_error", "param": None}}
    return answered(row, status, body, detail)


def has_failed(result_line: bytes) -> bool:
    return _value(decode_columns(decode_columns(result_line)["response"]), "status_code") != 200


def _value(fields: dict[str, Raw], name: str) -> object:
    with suppress(KeyError, msgspec.DecodeError, RecursionError):
        return msgspec.json.decode(fields[name])
    return None
