"""The JSON of a chat or text completion, whole or in chunks."""

import codecs
import secrets
import time
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from typing import ClassVar

import anyio.lowlevel
import msgspec

from slotwise.api.generation import BaseReply, remarks
from slotwise.api.responses import token_scores
from slotwise.data.rows import escape_breaks, json_line
from slotwise.models.installed import Installed
from slotwise.request.openai import CompletionFields, Json, TextFields
from slotwise.request.prompts import call_as_dict
from slotwise.supervisor.output import CompletionOutput, RequestOutput
from slotwise.supervisor.supervisor import RequestStream
from slotwise_protocol.messages import CallDelta, Delta, Score

DONE = b"data: [DONE]\n\n"
_SILENCE = Delta(0, 0, "", [])
_encode = msgspec.json.Encoder().encode


_Decoder = codecs.getincrementaldecoder("utf-8")


def event(body: object) -> bytes:
    return b"data: %b\n" % json_line(body)


class CompletionReply(BaseReply):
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

    def ending(self, streams: Sequence[RequestStream]) -> bytes:
        if not self.include_usage:
            return DONE
        return event(self._head | {"choices": [], "usage": self._usage(streams)}) + DONE

    def failure(self, body: Json) -> bytes:
        return event(body)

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
    if choice["finish_reason"] == "repetition":
        # Typed clients reject a finish reason that OpenAI does not have.
        choice |= {"finish_reason": "length", "stop_reason": "repetition"}
    # Only a choice's last delta, or its label, has any.
    if source.finish_reason or source.probabilities:
        choice |= remarks(source, stream)
    return choice


class ChatReply(CompletionReply):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def whole_choice(self, index: int, choice: CompletionOutput, stream: RequestStream) -> Json:
        message: Json = {"role": "assistant", "content": choice.text, **_reasoning(choice)}
        if choice.tool_calls:
            message["content"] = choice.text or None
            message["tool_calls"] = [call_as_dict(call) for call in choice.tool_calls]
        return {"message": message, "logprobs": _logprobs(choice)}

    def chunk_choice(self, index: int, delta: Delta, stream: RequestStream, first: bool) -> Json:
        said: Json = {"role": "assistant"} if first else {}
        if delta.text or not (delta.reasoning or delta.calls):
            said["content"] = delta.text
        if delta.calls:
            said["tool_calls"] = [_call_piece(piece) for piece in delta.calls]
        return {"delta": said | _reasoning(delta), "logprobs": _logprobs(delta)}

    def opens_apart(self, delta: Delta) -> bool:
        # OpenAI's client counts the scores of a choice's first chunk twice.
        return bool(delta.scores or delta.calls)


def _reasoning(source: CompletionOutput | Delta) -> Json:
    # Clients are split between the two names.
    text = source.reasoning
    return {"reasoning": text, "reasoning_content": text} if text else {}


def _logprobs(source: CompletionOutput | Delta) -> Json | None:
    return {"content": token_scores(source.scores), "refusal": None} if source.scores else None


def _call_piece(piece: CallDelta) -> Json:
    # Clients join whatever pieces repeat, so only the first has the id and the name.
    rest = call_as_dict(piece) if piece.name else {"function": {"arguments": piece.arguments}}
    return {"index": piece.index, **rest}


class TextLogprobs:
    """A text choice's echo and scores, whole or by delta. Offsets count characters."""

    def __init__(self) -> None:
        self._decoder = _Decoder(errors="replace")
        self._length = 0
        self._columns = _columns()

    def echo(self, prompt: str | None, scores: Sequence[Score]) -> str:
        """The prompt as it was sent, unless the tokens that were scored spell something else."""
        spelled = b"".join(score.chosen.piece for score in scores).decode(errors="replace")
        text = prompt if prompt is not None and spelled.endswith(prompt) else spelled
        # What the tokenizer put first, such as a BOS, is no part of the text.
        self._length = len(text) - len(spelled)
        self.add(scores)
        self._columns["token_logprobs"][0] = self._columns["top_logprobs"][0] = None
        self._decoder.reset()
        self._length = len(text)
        return text

    def add(self, scores: Sequence[Score]) -> None:
        for score in scores:
            top: dict[str, float] = {}
            # Two tokens may be spelled alike, and then the likelier one stands.
            for candidate in (*score.top, score.chosen):
                top.setdefault(_spelling(candidate.piece), candidate.logprob)
            row = _spelling(score.chosen.piece), score.chosen.logprob, top, max(0, self._length)
            for column, value in zip(self._columns.values(), row, strict=True):
                column.append(value)
            self._length += len(self._decoder.decode(score.chosen.piece))

    def take(self) -> dict[str, list[object]]:
        """The scores since the last call."""
        columns, self._columns = self._columns, _columns()
        return columns


def _columns() -> dict[str, list[object]]:
    return {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}


def _spelling(piece: bytes) -> str:
    try:
        return piece.decode()
    except UnicodeDecodeError:
        # OpenAI's form for part of a character, which also keeps such tokens apart as keys.
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)


class TextReply(CompletionReply):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(self, fields: TextFields, model: Installed, echoes: list[str | None]) -> None:
        super().__init__(fields, model)
        self._only_echoes = fields.only_echoes
        # What each prompt's choices start with. None leaves it to its scores.
        self._echoes = echoes
        self._transcripts: defaultdict[int, TextLogprobs] = defaultdict(TextLogprobs)

    def whole_choice(self, index: int, choice: CompletionOutput, stream: RequestStream) -> Json:
        return self._said(index, choice, stream)

    def chunk_choice(self, index: int, delta: Delta, stream: RequestStream, first: bool) -> Json:
        return self._said(index, delta, stream) if delta.tokens else {"text": "", "logprobs": None}

    def completion_tokens(self, stream: RequestStream) -> int:
        return 0 if self._only_echoes else stream.completion_tokens

    def _said(self, index: int, source: CompletionOutput | Delta, stream: RequestStream) -> Json:
        first, transcript, echo = index not in self._transcripts, self._transcripts[index], ""
        if first and self._echoes:
            prompt, scores = self._echoes[index // stream.options.n], stream.prompt_scores
            echo = transcript.echo(prompt, scores) if scores else prompt or ""
        if self._only_echoes:
            said: Json = {"text": echo, "finish_reason": "length"}
        else:
            said = {"text": echo + source.text}
            transcript.add(source.scores)
        return said | {"logprobs": None if stream.options.logprobs is None else transcript.take()}
