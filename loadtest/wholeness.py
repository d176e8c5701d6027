"""Decides whether an OpenAI answer is whole. Bytes in, a verdict out; no IO."""

from typing import Protocol

import msgspec
from msgspec import Struct


class NotWhole(Exception):
    """Its message holds nothing that is special to one request, so that equal faults add up."""


class Asked(Protocol):
    @property
    def max_tokens(self) -> int: ...
    @property
    def choices(self) -> int: ...
    @property
    def streamed(self) -> bool: ...


class _PromptDetails(Struct):
    cached_tokens: int | None = None


class Usage(Struct):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: _PromptDetails | None = None

    @property
    def cached_tokens(self) -> int | None:
        return self.prompt_tokens_details.cached_tokens if self.prompt_tokens_details else None


class _Text(Struct):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None


class _Choice(Struct):
    index: int
    text: str | None = None
    delta: _Text | None = None
    message: _Text | None = None
    finish_reason: str | None = None


class _Reply(Struct):
    choices: list[_Choice] | None = None
    usage: Usage | None = None
    error: object = None


_decode = msgspec.json.Decoder(_Reply).decode


class Answer:
    """`exact` says that the server honours ignore_eos, so that no answer may stop early."""

    def __init__(self, job: Asked, exact: bool) -> None:
        # Streamed chunks that had text or an end. One with only a role is no token yet.
        self.pieces = 0
        # Those of a text completion that had text.
        self.texts: list[str] = []
        self._job = job
        self._exact = exact
        self._unread = b""
        self._reasons: dict[int, str] = {}
        self._usage: Usage | None = None
        self._done = False

    def feed(self, data: bytes) -> None:
        self._unread += data
        if self._job.streamed:
            *lines, self._unread = self._unread.split(b"\n")
            for line in lines:
                self._read_line(line.rstrip(b"\r"))

    def finish(self) -> Usage:
        job = self._job
        if not job.streamed:
            self._read_reply(self._unread)
        elif not self._done:
            raise NotWhole("the stream ended without [DONE]")
        if len(self._reasons) < job.choices:
            raise NotWhole("a choice has no finish_reason")
        if (usage := self._usage) is None:
            raise NotWhole("no usage")
        if not 0 < usage.prompt_tokens == usage.total_tokens - usage.completion_tokens:
            raise NotWhole("the usage does not add up")
        asked = job.max_tokens * job.choices
        if usage.completion_tokens > asked:
            raise NotWhole("more tokens than were asked for")
        if usage.completion_tokens < asked and (
            self._exact or "stop" not in self._reasons.values()
        ):
            raise NotWhole("fewer tokens than were asked for")
        return usage

    def _read_line(self, line: bytes) -> None:
        field, _, value = line.partition(b":")
        if field == b"error":
            raise NotWhole(f"an error event: {excerpt(value)}")
        if field != b"data":
            return
        if self._done:
            raise NotWhole("data after [DONE]")
        if value.strip() == b"[DONE]":
            self._done = True
        else:
            self._read_reply(value)

    def _read_reply(self, data: bytes) -> None:
        try:
            reply = _decode(data.decode())
        except UnicodeDecodeError:
            raise NotWhole("invalid UTF-8") from None
        except msgspec.DecodeError:
            raise NotWhole("invalid JSON, or not a chat answer") from None
        if reply.error is not None:
            raise NotWhole(f"an error event: {excerpt(msgspec.json.encode(reply.error))}")
        self._usage = reply.usage or self._usage
        for choice in reply.choices or ():
            self._read_choice(choice)

    def _read_choice(self, choice: _Choice) -> None:
        if not 0 <= choice.index < self._job.choices:
            raise NotWhole("a choice that was not asked for")
        if not self._job.streamed and choice.message is None:
            raise NotWhole("a choice has no message")
        if choice.text:
            self.texts.append(choice.text)
        said = choice.text or (choice.delta and any(msgspec.structs.astuple(choice.delta)))
        if said or choice.finish_reason:
            if choice.index in self._reasons:
                raise NotWhole("a choice went on after its finish_reason")
            self.pieces += 1
        if reason := choice.finish_reason:
            if reason not in ("stop", "length"):
                raise NotWhole(f"finish_reason {reason!r}")
            self._reasons[choice.index] = reason


def excerpt(data: bytes) -> str:
    return " ".join(data.decode(errors="replace").split())[:200]
