"""The queue of inputs to embed. Those of different requests share a batch."""

from array import array
from itertools import islice
from typing import NamedTuple

from slotwise.engine.core.sequence import TokenArray
from slotwise.engine.outbox import CANCELLED, Outbox
from slotwise.llama.embedder import MAX_INPUTS, Embedder
from slotwise.llama.tokenizer import Tokenizer, TooManyTokens
from slotwise_protocol.errors import SlotwiseError
from slotwise_protocol.messages import Accepted, Embed, Embedded, Failed, Started
from slotwise_protocol.request import Text

# Short inputs are packed up to this, which keeps text flowing between two batches.
BATCH_TOKENS = 512


class Input(NamedTuple):
    id: int
    tokens: TokenArray
    truncated_tokens: int
    priority: int


def accept(embed: Embed, tokenizer: Tokenizer, embedder: Embedder) -> tuple[Accepted, Input]:
    """Runs on an intake thread."""
    window = min(embed.window or embedder.window, embedder.window)
    if isinstance(embed.prompt, Text):
        limit = None if embed.truncate else window
        ids, suffix = _encode(embed.prompt.text, tokenizer, embedder.prefix, limit), embedder.suffix
    else:
        ids, suffix = embed.prompt.ids, []
        tokenizer.check(ids, "input")
    count = len(ids) + len(suffix)
    if not count:
        raise SlotwiseError.refusal("input", "it is empty")
    if count > window and not embed.truncate:
        raise _too_long(window, str(count))
    ids = ids[: window - len(suffix)] + suffix
    cut = count - len(ids)
    accepted = Accepted(embed.id, ids, seed=0, window=window, keep=0, truncated_tokens=cut)
    return accepted, Input(embed.id, array("i", ids), cut, embed.priority)


def _encode(text: str, tokenizer: Tokenizer, prefix: list[int], limit: int | None) -> list[int]:
    try:
        ids = tokenizer.encode(text, add_bos=True, limit=limit)
    except TooManyTokens as error:
        assert limit is not None
        raise _too_long(limit, f"at least {error.at_least}") from None
    except SlotwiseError as error:
        message = "input" + error.message.removeprefix(error.field or "")
        raise SlotwiseError(error.code, message, "input") from None
    return ids if ids[: len(prefix)] == prefix else prefix + ids


def _too_long(window: int, count: str) -> SlotwiseError:
    cause = f"the input has {count}. Shorten it, or set truncate."
    return SlotwiseError.overflow("input", window, cause)


class Embeddings:
    def __init__(self, embedder: Embedder, outbox: Outbox, max_waiting: int) -> None:
        self._embedder = embedder
        self._outbox = outbox
        self._max_waiting = max_waiting
        self._waiting: dict[int, Input] = {}

    def __len__(self) -> int:
        return len(self._waiting)

    def add(self, item: Input) -> None:
        if len(self._waiting) < self._max_waiting:
            self._waiting[item.id] = item
        else:
            self._outbox.append(Failed(item.id, SlotwiseError.queue_full().problem))

    def cancel(self, request_id: int) -> None:
        if self._waiting.pop(request_id, None):
            self._outbox.append(Failed(request_id, CANCELLED))

    def step(self) -> None:
        batch = self._take_batch()
        self._outbox.extend(Started(item.id, cached_tokens=0) for item in batch)
        self._outbox.flush()
        try:
            vectors = self._embedder.embed([item.tokens for item in batch])
        except SlotwiseError as error:
            self._outbox.extend(Failed(item.id, error.problem) for item in batch)
            return
        for item, vector in zip(batch, vectors, strict=True):
            self._outbox.append(Embedded(item.id, vector, len(item.tokens), item.truncated_tokens))

    def _take_batch(self) -> list[Input]:
        """The oldest input, so that none starves, and then the most urgent that fit."""
        oldest, *others = self._waiting.values()
        batch = [oldest]
        room = min(BATCH_TOKENS, self._embedder.window) - len(oldest.tokens)
        for item in islice(sorted(others, key=lambda item: item.priority), MAX_INPUTS - 1):
            room -= len(item.tokens)
            if room < 0:
                break
            batch.append(item)
        for item in batch:
            del self._waiting[item.id]
        return batch
