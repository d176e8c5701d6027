"""The JSON of an answer, whole or in chunks. Each route says where its text goes."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

import msgspec

from slotwise.api.openai.fields import Fields
from slotwise.models.installed import Installed
from slotwise.supervisor.answer import Answer, Choice
from slotwise.supervisor.stream import Stream
from slotwise_protocol.messages import Delta

Json = dict[str, object]

DONE = b"data: [DONE]\n\n"
_SILENCE = Delta(0, 0, "", [])
_encode = msgspec.json.Encoder().encode


def event(body: object) -> bytes:
    return b"data: %b\n\n" % _encode(body)


class Reply(ABC):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, fields: Fields, model: Installed) -> None:
        self.streamed = bool(fields.stream)
        self.include_usage = fields.include_usage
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
    def whole_text(self, index: int, text: str) -> Json: ...

    @abstractmethod
    def chunk_text(self, index: int, text: str, first: bool) -> Json: ...

    def whole(self, answers: Sequence[Answer], streams: Sequence[Stream]) -> Json:
        choices: list[Json] = []
        for answer in answers:
            for choice in answer.choices:
                text = self.whole_text(len(choices), choice.text)
                choices.append(_choice(text, len(choices), choice, answer.truncated_tokens))
        return self._head | {"choices": choices, "usage": _usage(streams)}

    def chunk(self, index: int, delta: Delta, truncated_tokens: int) -> bytes:
        """Nothing for a delta with no news, but for the very first: that commits the status."""
        if not (delta.text or delta.finish_reason) and self._begun:
            return b""
        first, earlier = index >= self._begun, b""
        if first:
            # OpenAI's client fails unless the choices begin in order.
            earlier = b"".join(self._chunk(at, _SILENCE, True) for at in range(self._begun, index))
            self._begun = index + 1
        return earlier + self._chunk(index, delta, first, truncated_tokens)

    def usage_chunk(self, streams: Sequence[Stream]) -> bytes:
        return event(self._head | {"choices": [], "usage": _usage(streams)})

    def _chunk(self, index: int, delta: Delta, first: bool, truncated_tokens: int = 0) -> bytes:
        choice = _choice(self.chunk_text(index, delta.text, first), index, delta, truncated_tokens)
        return b"%b%b]}\n\n" % (self._opening, _encode(choice))


def _choice(choice: Json, index: int, source: Choice | Delta, truncated_tokens: int) -> Json:
    choice["index"] = index
    choice["logprobs"] = None
    choice["finish_reason"] = source.finish_reason
    if source.shifts:
        choice["shifts"] = source.shifts
    # Here too, since a stream has no usage unless it was asked for.
    if truncated_tokens and source.finish_reason:
        choice["truncated_tokens"] = truncated_tokens
    return choice


def _usage(streams: Sequence[Stream]) -> Json:
    prompt_tokens = sum(len(stream.prompt) for stream in streams)
    completion_tokens = sum(stream.completion_tokens for stream in streams)
    usage: Json = {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": sum(s.cached_tokens or 0 for s in streams)},
    }
    if truncated_tokens := sum(stream.truncated_tokens for stream in streams):
        usage["truncated_tokens"] = truncated_tokens
    return usage
