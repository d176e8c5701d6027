"""A request for text. It keeps every sampled id, so a new runner can go on where one stopped."""

import io
import time
from array import array
from collections import deque
from collections.abc import AsyncIterator, Callable

from msgspec.structs import replace

from slotwise.supervisor.answer import Answer, Choice
from slotwise.supervisor.call import Call
from slotwise_protocol.errors import ErrorCode, SlotwiseError
from slotwise_protocol.messages import (
    Accepted,
    Delta,
    Question,
    Reply,
    Score,
    Scored,
    Started,
    Submit,
)
from slotwise_protocol.request import Options, Prompt, Text, Tokens

MAX_UNREAD_BYTES = 2 << 20
# What a delta, or a candidate in it, takes in memory beside its text.
_OBJECT_BYTES = 200


class Stream(Call):
    """Iterate it for deltas if it is `streamed`. Either way, `answer` gives the whole."""

    def __init__(
        self, prompt: Prompt, options: Options, streamed: bool, on_end: Callable[[Call], None]
    ) -> None:
        super().__init__(Submit(0, prompt, options), on_end)
        self.weight = options.n
        self.size_bytes *= options.n
        self.options = options
        self.prompt = array("i")
        # Whole before the first delta, if `prompt_logprobs` is set.
        self.prompt_scores: list[Score] = []
        self.truncated_tokens = 0
        self.cached_tokens: int | None = None
        self.started_at: float | None = None
        self.first_token_at: float | None = None
        self._streamed = streamed
        self._outputs = [array("i") for _ in range(options.n)]
        self._texts = [io.StringIO() for _ in range(options.n)]
        self._scores: list[list[Score]] = [[] for _ in range(options.n)]
        self._endings: dict[int, Delta] = {}
        self._unread: deque[Delta] = deque()
        self._unread_bytes = 0

    @property
    def completion_tokens(self) -> int:
        return sum(map(len, self._outputs))

    def __aiter__(self) -> AsyncIterator[Delta]:
        assert self._streamed
        return self

    async def __anext__(self) -> Delta:
        while not self._unread:
            if self.ended_at is not None:
                raise self.error or StopAsyncIteration
            await self._wait()
        delta = self._unread.popleft()
        self._unread_bytes -= _size_bytes(delta)
        return delta

    async def answer(self) -> Answer:
        """Waits for the end. Deltas that were not read by now are dropped."""
        self._streamed = False
        self._unread.clear()
        await self.result()
        choices = []
        for index, (text, output) in enumerate(zip(self._texts, self._outputs, strict=True)):
            last = self._endings[index]
            assert last.finish_reason
            ending = last.finish_reason, last.shifts, self._scores[index]
            choices.append(Choice(text.getvalue(), list(output), *ending))
        assert self.options.seed is not None
        counts = len(self.prompt), self.cached_tokens or 0, self.truncated_tokens
        return Answer(choices, *counts, self.options.seed, self.prompt_scores)

    def put(self, wire_id: int) -> Question:
        if not self.prompt:
            return super().put(wire_id)
        self.wire_id = wire_id
        resume = [list(output) for output in self._outputs]
        return Submit(wire_id, Tokens(list(self.prompt)), self.options, resume)

    def receive(self, reply: Reply) -> None:
        if isinstance(reply, Delta):
            self._extend(reply)
        elif isinstance(reply, Scored):
            self.prompt_scores[reply.start : reply.start + len(reply.scores)] = reply.scores
        else:
            if isinstance(reply, Accepted):
                self._accept(reply)
            elif isinstance(reply, Started) and self.cached_tokens is None:
                self.cached_tokens, self.started_at = reply.cached_tokens, time.monotonic()
            super().receive(reply)

    def _accept(self, accepted: Accepted) -> None:
        if not self.prompt:
            # Templates read the date, so a replay sends these ids and never the chat again.
            self.prompt = array("i", accepted.prompt)
            self._question = Submit(0, Text(""))
            self.truncated_tokens = accepted.truncated_tokens
            self.options = replace(
                self.options, seed=accepted.seed, window=accepted.window, keep=accepted.keep
            )

    def _extend(self, delta: Delta) -> None:
        self.advanced, self.strikes, self.trials = True, 0, 0
        self.first_token_at = self.first_token_at or time.monotonic()
        self._outputs[delta.choice].extend(delta.tokens)
        self._texts[delta.choice].write(delta.text)
        self._scores[delta.choice] += delta.scores
        if delta.finish_reason:
            self._endings[delta.choice] = delta
        if not self._streamed:
            return
        self._unread.append(delta)
        self._unread_bytes += _size_bytes(delta)
        self._changed.set()
        if self._unread_bytes > MAX_UNREAD_BYTES:
            self._unread.clear()
            message = f"the reader fell over {MAX_UNREAD_BYTES:,} bytes behind the answer"
            self.end(SlotwiseError(ErrorCode.SLOW_READER, message))


def _size_bytes(delta: Delta) -> int:
    return len(delta.text) + _OBJECT_BYTES * (1 + sum(len(score.top) for score in delta.scores))
