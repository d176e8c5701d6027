"""Picks the next token for every row of a step. A row's token depends only on that row.

The order is llama.cpp's: logit bias, penalties, grammar, top-k, top-p, min-p, temperature, draw.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from math import isfinite, isqrt

import numpy as np

from slotwise.engine.draws import (
    LONE_DEPTH,
    Indexes,
    Logits,
    Row,
    draw_alone,
    draw_among,
    draw_from_all,
    draw_from_top,
)

# Rows are taken in chunks of about this many blocks, which bounds the temporaries.
_CHUNK_BLOCKS = 1 << 17
# Rows with one grammar meet the same few masks again and again.
_CACHED_MASKS = 64
# A lone row takes a path of its own up to this top-k.
_LONE_TOP_K = 128


class Sampler:
    def __init__(
        self, vocabulary: int, end_tokens: Sequence[int], suppressed: Sequence[int] = ()
    ) -> None:
        self._vocabulary = vocabulary
        self._lone_top_k = min(_LONE_TOP_K, vocabulary // LONE_DEPTH)
        self._end_tokens = np.array(end_tokens, np.intp)
        self._suppressed = np.array(suppressed, np.intp)

    @np.errstate(all="ignore")
    def sample(self, logits: Logits, rows: Sequence[Row]) -> list[int | None]:
        """May overwrite `logits`. A row with a NaN, or whose best logit is infinite, gets None."""
        assert logits.shape == (len(rows), self._vocabulary)
        logits = np.ascontiguousarray(logits)
        if len(self._suppressed):
            logits[:, self._suppressed] = -np.inf
        tokens: list[int | None] = [None] * len(rows)
        by_top_k: defaultdict[int, list[int]] = defaultdict(list)
        for index, (line, row) in enumerate(zip(logits, rows, strict=True)):
            options = row.options
            _bias(line, options.logit_bias)
            _penalize(line, row)
            if row.allowed is not None:
                are_allowed, fewer = _minority(row.allowed, len(line))
                if are_allowed:
                    tokens[index] = draw_among(line, fewer, row)
                    continue
                line[fewer] = -np.inf
            elif options.ignore_eos:
                line[self._end_tokens] = -np.inf
            if options.temperature == 0 or options.top_k == 1:
                best = int(line.argmax())
                tokens[index] = best if isfinite(line[best]) else None
            elif len(rows) == 1 and 0 < options.top_k <= self._lone_top_k:
                tokens[index] = draw_alone(line, row)
            elif 0 < options.top_k < self._vocabulary:
                by_top_k[options.top_k].append(index)
            else:
                tokens[index] = draw_from_all(line, row)

        for k, indexes in by_top_k.items():
            size = max(1, _CHUNK_BLOCKS * _depth(self._vocabulary, k) // self._vocabulary)
            for start in range(0, len(indexes), size):
                chunk = indexes[start : start + size]
                top, their_tokens = _top_k(logits, chunk, k + 1)
                drawn = draw_from_top(top[:, :k], their_tokens, [rows[i] for i in chunk])
                # Equal logits must fall in the same order as for a row that is alone.
                tied = (top[:, 1:] == top[:, :-1]).any(axis=1) & (k <= self._lone_top_k)
                for index, token, again in zip(chunk, drawn, tied.tolist(), strict=True):
                    tokens[index] = draw_alone(logits[index], rows[index]) if again else token
        return tokens


@lru_cache(_CACHED_MASKS)
def _minority(mask: bytes, vocabulary: int) -> tuple[bool, Indexes]:
    """Whether a mask allows fewer tokens than it forbids, and those on the smaller side."""
    bits = np.unpackbits(np.frombuffer(mask, np.uint8), count=vocabulary, bitorder="little")
    allowed = bits.view(np.bool_)
    few = bool(2 * np.count_nonzero(allowed) < vocabulary)
    return few, np.flatnonzero(allowed if few else ~allowed)


def _bias(logits: Logits, bias: dict[int, float]) -> None:
    if bias:
        tokens = np.fromiter(bias, np.intp)
        known = tokens < len(logits)
        logits[tokens[known]] += np.fromiter(bias.values(), np.float32)[known]


def _penalize(logits: Logits, row: Row) -> None:
    options = row.options
    if options.repeat_penalty != 1 and options.repeat_last_n != 0:
        start = 0 if options.repeat_last_n < 0 else -options.repeat_last_n
        tails = [np.asarray(part[start:], np.int32) for part in (row.prompt, row.output)]
        recent = np.concatenate(tails)[start:]
        seen, penalty = logits[recent], options.repeat_penalty
        logits[recent] = np.where(seen > 0, seen / penalty, seen * penalty)
    if (options.frequency_penalty or options.presence_penalty) and row.output:
        tokens, counts = np.unique(row.output, return_counts=True)
        logits[tokens] -= counts * options.frequency_penalty + options.presence_penalty


def _depth(vocabulary: int, k: int) -> int:
    """The block size that balances choosing k blocks against reading them, which costs more."""
    return max(1, isqrt(vocabulary // k) // 2)


def _top_k(logits: Logits, indexes: list[int], k: int) -> tuple[Logits, Indexes]:
    """The k best logits of each of these rows, best first, and their tokens. NaN counts as best.

    They lie in the k blocks with the highest maxima, so one pass rules out nearly all the rest.
    A block is a column of the row folded into a table, as maxima down columns vectorise well.
    """
    vocabulary = logits.shape[1]
    depth = _depth(vocabulary, k)
    blocks, spare = divmod(vocabulary, depth)
    folded = depth * blocks
    maxima = np.empty((len(indexes), blocks), np.float32)
    for index, out in zip(indexes, maxima, strict=True):
        logits[index, :folded].reshape(depth, blocks).max(axis=0, out=out)
    best_blocks = maxima.argpartition(-k)[:, None, -k:]

    tokens = np.empty((len(indexes), depth * k + spare), np.intp)
    tokens[:, :spare] = np.arange(folded, vocabulary)
    tokens[:, spare:] = (np.arange(0, folded, blocks)[:, None] + best_blocks).reshape(-1, depth * k)
    values = logits.take(tokens + np.array(indexes)[:, None] * vocabulary)

    each = np.arange(len(indexes))[:, None]
    best = values.argpartition(-k)[:, -k:]
    best = best[each, values[each, best].argsort()[:, ::-1]]
    return values[each, best], tokens[each, best]
