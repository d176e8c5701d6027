"""The JSON of an answer, whole or in chunks. Each route says what a choice holds."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

import anyio.lowlevel
import msgspec

from slotwise.jobs.rows import escape_breaks, json_line
from slotwise.models.installed import Installed
from slotwise.request.openai import CompletionFields, Json
from slotwise.supervisor.output import CompletionOutput, RequestOutput
from slotwise.supervisor.supervisor import RequestStream
from slotwise_protocol.messages import Delta

DONE = b"data: [DONE]\n\n"
_SILENCE = Delta(0, 0, "", [])
_encode = msgspec.json.Encoder().encode


def event(body: object) -> bytes:
    return b"data: %b\n" % json_line(body)


class Reply(ABC):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, fields: CompletionFields, model: Installed) -> None:
        self.streamed = bool(fields.stream)
        self.include_usage = bool(fields.stream_options and fields.stream_options.include_usage)
        self._head: Json = {
            "id": f"{self.id_prefix}-{secrets.token_hex(12)}",
            "object": self.chunk_object if self.streamed else self.whole_object,
            "created": int(time.time()),
            "model": fields.model or model.name,
        }
        # All that precedes the choice is the same in every chunk, so it is encoded once.
        head = self._head | {"usage": None} if self.include_usage else self._head
        self._opening = event(head | {"choices": []}).removesuffix(b"]}\n\n")
        # How many choices have had a chunk.
        self._begun = 0

    @abstractmethod
    def whole_choice(self, index: int, choice: CompletionOutput, stream: RequestStream) -> Json: ...

    @abstractmethod
    def chunk_choice(
        self, index: int, delta: Delta, stream: RequestStream, first: bool
    ) -> Json: ...

    def opens_apart(self, delta: Delta) -> bool:
        """Whether a choice that begins with this delta needs an empty chunk before it."""
        return False

    def completion_tokens(self, stream: RequestStream) -> int:
        return stream.completion_tokens

    async def whole(
        self, answers: Sequence[RequestOutput], streams: Sequence[RequestStream]
    ) -> Json:
        choices: list[Json] = []
        for answer, stream in zip(answers, streams, strict=True):
            for choice in answer.choices:
                said = self.whole_choice(len(choices), choice, stream)
                choices.append(_choice(said, len(choices), choice, stream))
                if choice.scores:
                    # Spelling out scores takes milliseconds, and there may be a thousand choices.
                    await anyio.lowlevel.checkpoint()
        return self._head | {"choices": choices, "usage": self._usage(streams)}

    def chunk(self, index: int, delta: Delta, stream: RequestStream) -> bytes:
        """Nothing for a delta with no news, but for the very first: that commits the status."""
        news = delta.text or delta.reasoning or delta.calls or delta.scores or delta.finish_reason
        if not news and self._begun:
            return b""
        first, earlier = index >= self._begun, b""
        if first:
            first = not self.opens_apart(delta)
            # OpenAI's client fails unless the choices begin in order.
            silent = range(self._begun, index if first else index + 1)
            earlier = b"".join(self._chunk(at, _SILENCE, stream, True) for at in silent)
            self._begun = index + 1
        return earlier + self._chunk(index, delta, stream, first)

    def usage_chunk(self, streams: Sequence[RequestStream]) -> bytes:
        return event(self._head | {"choices": [], "usage": self._usage(streams)})

    def _chunk(self, index: int, delta: Delta, stream: RequestStream, first: bool) -> bytes:
        choice = _choice(self.chunk_choice(index, delta, stream, first), index, delta, stream)
        return b"%b%b]}\n\n" % (self._opening, escape_breaks(_encode(choice)))

    def _usage(self, streams: Sequence[RequestStream]) -> Json:
        prompt_tokens = sum(len(stream.prompt) for stream in streams)
        completion_tokens = sum(map(self.completion_tokens, streams))
        usage: Json = {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(s.cached_tokens or 0 for s in streams)},
        }
        if truncated_tokens := sum(stream.truncated_tokens for stream in streams):
            usage["truncated_tokens"] = truncated_tokens
        return usage


def _choice(
    choice: Json, index: int, source: CompletionOutput | Delta, stream: RequestStream
) -> Json:
    choice["index"] = index
    choice.setdefault("finish_reason", source.finish_reason)
    if source.shifts:
        choice["shifts"] = source.shifts
    # Here too, since a stream has no usage unless it was asked for.
    if stream.truncated_tokens and source.finish_reason:
        choice["truncated_tokens"] = stream.truncated_tokens
    return choice
