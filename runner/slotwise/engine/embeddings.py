"""The inputs that wait to be embedded. They take turns with prompts, in the scheduler's order."""

from dataclasses import dataclass
from itertools import islice

import numpy as np

from slotwise.engine.backend import EmbeddingLimits
from slotwise.engine.core.queue import RankedQueue
from slotwise.engine.core.scheduler import Scheduler
from slotwise.engine.core.sequence import TokenArray
from slotwise.engine.core.step import Run
from slotwise_protocol.errors import ErrorCode, Problem, SlotwiseError
from slotwise_protocol.messages import Embedded, Failed

_NO_VECTOR = Problem(
    ErrorCode.DECODE_FAILED, "the model gave no usable vector: its weights may be damaged"
)


@dataclass(slots=True, eq=False)
class EmbeddingInput:
    id: int
    tokens: TokenArray
    truncated_tokens: int
    priority: int
    unknown_tokens: int = 0
    rank: int = 0
    started: bool = False
    # It was in a batch that failed.
    alone: bool = False

    def reply(self, vector: bytes) -> Embedded | Failed:
        if not np.isfinite(np.frombuffer(vector, "<f4")).all():
            return Failed(self.id, _NO_VECTOR)
        counts = len(self.tokens), self.truncated_tokens, self.unknown_tokens
        return Embedded(self.id, vector, *counts)


class EmbeddingQueue(RankedQueue[EmbeddingInput]):
    def __init__(self, limits: EmbeddingLimits, scheduler: Scheduler) -> None:
        super().__init__()
        self._limits = limits
        self._scheduler = scheduler
        # The backend holds a part of one input at most. One that is overtaken starts again.
        self._partial_id, self._computed = -1, 0

    def submit(self, item: EmbeddingInput) -> None:
        if len(self) >= self._scheduler.limits.queue_sequences:
            raise SlotwiseError.queue_full()
        item.rank, _ = self._scheduler.arrive(item.priority)
        self.add(item.id, item.rank, item)

    def plan(self) -> dict[EmbeddingInput, Run]:
        """The next batch: whole inputs, or a part of a long one. Empty if it is not their turn."""
        first, *others = islice(self, self._limits.batch_inputs)
        room = min(self._limits.batch_tokens, self._scheduler.take_turn(first.rank, first.priority))
        if not room:
            return {}
        start = self._computed if first.id == self._partial_id else 0
        tokens = first.tokens[start : start + room] if self._limits.splits else first.tokens
        self._partial_id, self._computed = first.id, start + len(tokens)
        batch = {first: Run(0, start, tokens, len(tokens))}
        room -= len(tokens)
        for item in others:
            room -= len(item.tokens)
            # Less urgent inputs would only make the first wait for a longer batch.
            if start or room < 0 or item.priority > first.priority or first.alone or item.alone:
                break
            batch[item] = Run(len(batch), 0, item.tokens, len(item.tokens))
        return batch

    def recover(self, batch: dict[EmbeddingInput, Run]) -> EmbeddingInput | None:
        """After a batch fails, each input runs alone. Returns the one that has failed alone."""
        self._partial_id = -1
        for item in batch:
            item.alone = True
        return next(iter(batch)) if len(batch) == 1 else None
