"""The kind of job in which every row is a whole OpenAI request."""

import secrets
from collections.abc import Awaitable, Callable, Collection

import msgspec

from slotwise.client.seeds import derived_seed
from slotwise.jobs.batch_lines import Json, Line, answered, not_run
from slotwise.jobs.rows import Row, RowError, decode_columns, excerpt
from slotwise.jobs.task import Attempt, Demand, Result
from slotwise_protocol.errors import ErrorCode, SlotwiseError

# Takes a line and the seed for a body that has none. Gives the status and the body of a response.
Send = Callable[[Line, int], Awaitable[tuple[int, Json]]]

# A body is held many times over, and its bytes must leave most of a shared queue to others.
_BODY_WEIGHT = 12
_CHOICE_WEIGHT = 4


class _Settings(msgspec.Struct):
    seed: int


class LinesTask:
    kind = "openai"
    wanted_columns: Collection[str] = ()

    def __init__(self, seed: int | None = None, endpoint: str | None = None) -> None:
        self.seed = secrets.randbits(32) if seed is None else seed
        self._seed_given = seed is not None
        self._endpoint = endpoint

    def settings(self) -> str:
        return msgspec.json.encode(_Settings(self.seed)).decode()

    def resume(self, settings: str) -> list[str]:
        earlier = msgspec.json.decode(settings, type=_Settings).seed
        if self._seed_given and earlier != self.seed:
            return [f"--seed was {earlier} and is now {self.seed}"]
        self.seed = earlier
        return []

    def demand(self, row: Row) -> Demand:
        line = self.line(row)
        fields, choices = decode_columns(line.body), min(line.choices, 2**20)
        prompt = b"".join(fields.get(name, b"") for name in ("model", "messages", "prompt"))
        weight = max(_BODY_WEIGHT, _CHOICE_WEIGHT * choices)
        return Demand(prompt, choices, len(row.source) * weight)

    def count_cut(self, lines: bytes) -> int:
        choices = msgspec.json.decode(lines)["response"]["body"].get("choices", ())
        return sum(choice["finish_reason"] == "length" for choice in choices)

    def can_improve(self, lines: bytes) -> bool:
        return False  # each line has its own limit

    async def answer(self, send: Send, attempt: Attempt) -> Result:
        row = attempt.row
        seed = derived_seed(self.seed, row.position, attempt.number)
        try:
            status, body = await send(self.line(row), seed)
        except RowError as error:
            return not_run(row, error)
        if status == 429:
            raise SlotwiseError.queue_full()
        if status != 200 and body["error"]["code"] in (ErrorCode.UNAVAILABLE, ErrorCode.CANCELLED):
            raise SlotwiseError(ErrorCode.UNAVAILABLE, body["error"]["message"])
        return answered(row, status, body)

    def line(self, row: Row) -> Line:
        line = Line.of(row)
        if self._endpoint and line.url != self._endpoint:
            cause = f"url: {excerpt(line.url)} is not this batch's endpoint, {self._endpoint}"
            raise RowError("mismatched_url", cause)
        return line
