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


class ScoreCount:
    """Towards MAX_SCORES. The streams of a request with several prompts share one."""

    total = 0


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
        # Whether `answer` has the scores. A reader that takes them from the deltas needs no copy.
        self.keeps_scores = True
        self.score_count = ScoreCount()
        # If this is set, a reader that falls behind pauses the stream instead of losing it.
        self.on_resume: Callable[[], None] | None = None
        self._streamed = streamed
        self._reading: Reading | None = None
        self._drafts = [Draft() for _ in range(options.n)]
        self._unread: deque[Delta] = deque()
        self._unread_bytes = 0
        # What it ends with if it reaches a window that is smaller than the one it began with.
        self._narrowed: SlotwiseError | None = None

    @property
    def completion_tokens(self) -> int:
        return sum(len(draft.tokens) for draft in self._drafts)

    @property
    def held_bytes(self) -> int:
        """Roughly the memory that its output takes, read or not."""
        candidates = len(self.prompt_scores) * (1 + (self.options.prompt_logprobs or 0))
        drafts_bytes = sum(draft.size_bytes for draft in self._drafts)
        return self._unread_bytes + _OBJECT_BYTES * candidates + drafts_bytes

    @property
    def waiting_since(self) -> float:
        unfinished = (draft for draft in self._drafts if not draft.is_finished)
        times = (draft.extended_at or self.submitted_at for draft in unfinished)
        return min(times, default=time.monotonic())

    def abandon(self, error: SlotwiseError) -> None:
        """Drops what is unread. The reader gets this error, even if the answer was complete."""
        self._unread.clear()
        self._unread_bytes = 0
        if self.ended_at is None:
            self.end(error)
        self.error = self.error or error

    def __aiter__(self) -> AsyncIterator[Delta]:
        assert self._streamed
        return self

    async def __anext__(self) -> Delta:
        while not self._unread:
            if self.ended_at is not None:
                raise self.error or StopAsyncIteration
            self._resume()
            await self._wait()
        delta = self._unread.popleft()
        self._unread_bytes -= _size_bytes(delta)
        return delta

    async def answer(self) -> Answer:
        """Waits for the end. Deltas that were not read by now are dropped."""
        self._streamed = False
        self._unread.clear()
        self._unread_bytes = 0
        self._resume()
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
            if (alternatives := self.options.prompt_logprobs) is not None:
                # Each choice echoes them, and so many are refused before any is computed.
                self._count_scores(len(self.prompt) * (1 + alternatives) * self.options.n)

    def _extend(self, delta: Delta) -> None:
        self.gained_tokens += len(delta.tokens)
        now = time.monotonic()
        self.first_token_at = self.first_token_at or now
        draft = self._drafts[delta.choice]
        draft.extend(delta, now, self.keeps_scores)
        cut_short = delta.finish_reason == "length" and len(draft.tokens) != self.options.max_tokens
        if cut_short and self._narrowed:
            self.end(self._narrowed)
        elif delta.scores:
            self._count_scores(sum(1 + len(score.top) for score in delta.scores))
        if self._streamed and self.ended_at is None:
            self._queue(delta)

    def _count_scores(self, count: int) -> None:
        self.score_count.total += count
        if self.score_count.total > MAX_SCORES:
            cause = (
                f"a request may have {MAX_SCORES:,} of them, alternatives included. Ask for fewer"
            )
            self.end(SlotwiseError.refusal("logprobs", cause))

    def _queue(self, delta: Delta) -> None:
        self._unread.append(delta)
        self._unread_bytes += _size_bytes(delta)
        self._changed.set()
        if self._unread_bytes <= MAX_UNREAD_BYTES:
            return
        if self.on_resume:
            self._pause()
        else:
            message = f"the reader fell over {MAX_UNREAD_BYTES:,} bytes behind the answer"
            self.abandon(SlotwiseError(ErrorCode.SLOW_READER, message))

    def _pause(self) -> None:
        """Frees its slot. It goes on later as it would after a crash."""
        assert self.replica
        self.paused = True
        self.replica.withdraw(self)
        self.take_back()

    def _resume(self) -> None:
        if self.paused and self.on_resume:
            self.paused = False
            self.on_resume()


def _size_bytes(delta: Delta) -> int:
    objects = 1 + len(delta.calls) + sum(len(score.top) for score in delta.scores)
    return len(delta.text) + len(delta.reasoning) + _OBJECT_BYTES * objects
