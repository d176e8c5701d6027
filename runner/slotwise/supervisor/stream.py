"""A request for text. It keeps every sampled id, so a new runner can go on where one stopped."""

import time
from array import array
from collections import deque
from collections.abc import AsyncIterator, Callable

from msgspec.structs import replace

from slotwise.supervisor.answer import Answer, Draft
from slotwise.supervisor.call import Call
from slotwise_protocol.errors import ErrorCode, SlotwiseError
from slotwise_protocol.messages import (
    Accepted,
    Delta,
    Question,
    Reading,
    Reply,
    Score,
    Scored,
    Started,
    Submit,
)
from slotwise_protocol.request import Options, Prompt, Text, Tokens

MAX_UNREAD_BYTES = 2 << 20
# Scores are kept until the request ends, and are most of what a long answer weighs.
MAX_SCORES = 1_000_000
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
        self._reading: Reading | None = None
        self._drafts = [Draft() for _ in range(options.n)]
        self._unread: deque[Delta] = deque()
        self._unread_bytes = self._score_count = 0
        # What it ends with if it reaches a window that is smaller than the one it began with.
        self._narrowed: SlotwiseError | None = None

    @property
    def completion_tokens(self) -> int:
        return sum(len(draft.tokens) for draft in self._drafts)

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
        choices = [draft.finished() for draft in self._drafts]
        assert self.options.seed is not None
        counts = len(self.prompt), self.cached_tokens or 0, self.truncated_tokens
        return Answer(choices, *counts, self.options.seed, self.prompt_scores)

    def put(self, wire_id: int) -> Question:
        if not self.prompt:
            return super().put(wire_id)
        self.wire_id = wire_id
        resume = [list(draft.tokens) for draft in self._drafts]
        return Submit(wire_id, Tokens(list(self.prompt)), self.options, resume, self._reading)

    def narrow(self, window: int) -> None:
        """Goes on in a runner with this window, for as long as that changes nothing."""
        began_with = self.options.window or 0
        if not self.prompt or began_with <= window:
            return
        self._narrowed = SlotwiseError(
            ErrorCode.UNAVAILABLE,
            f"the model was restarted with less memory, and its window of {window:,} tokens is "
            f"under the {began_with:,} that this request began with. Send it again",
        )
        self.options = replace(self.options, window=window, shift=False)
        if len(self.prompt) + max(len(draft.tokens) for draft in self._drafts) >= window:
            self.end(self._narrowed)

    def receive(self, reply: Reply) -> None:
        if isinstance(reply, Delta):
            self._extend(reply)
        elif isinstance(reply, Scored):
            self.prompt_scores[reply.start : reply.start + len(reply.scores)] = reply.scores
            self._count_scores(reply.scores)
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
            self._reading = accepted.reading
            self.truncated_tokens = accepted.truncated_tokens
            self.options = replace(
                self.options, seed=accepted.seed, window=accepted.window, keep=accepted.keep
            )

    def _extend(self, delta: Delta) -> None:
        self.gained_tokens += len(delta.tokens)
        self.first_token_at = self.first_token_at or time.monotonic()
        draft = self._drafts[delta.choice]
        draft.extend(delta)
        cut_short = delta.finish_reason == "length" and len(draft.tokens) != self.options.max_tokens
        if cut_short and self._narrowed:
            self.end(self._narrowed)
        elif delta.scores:
            self._count_scores(delta.scores)
        if self._streamed and self.ended_at is None:
            self._queue(delta)

    def _count_scores(self, scores: list[Score]) -> None:
        self._score_count += sum(1 + len(score.top) for score in scores)
        if self._score_count > MAX_SCORES:
            cause = (
                f"a request may have {MAX_SCORES:,} of them, alternatives included. Ask for fewer"
            )
            self.end(SlotwiseError.refusal("logprobs", cause))

    def _queue(self, delta: Delta) -> None:
        self._unread.append(delta)
        self._unread_bytes += _size_bytes(delta)
        self._changed.set()
        if self._unread_bytes > MAX_UNREAD_BYTES:
            self._unread.clear()
            message = f"the reader fell over {MAX_UNREAD_BYTES:,} bytes behind the answer"
            self.end(SlotwiseError(ErrorCode.SLOW_READER, message))


def _size_bytes(delta: Delta) -> int:
    objects = 1 + len(delta.calls) + sum(len(score.top) for score in delta.scores)
    return len(delta.text) + len(delta.reasoning) + _OBJECT_BYTES * objects
