"""Draws a token by top-k, top-p, min-p and temperature, in the way that is quickest for each case.

No generator state is kept: a draw is a function of its row, so a replay draws the same.
A score is a logit less its row's best: it is at most 0, so its exponential cannot overflow.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from hashlib import blake2b, shake_128
from itertools import accumulate
from math import exp, isfinite, isnan, isqrt
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from slotwise_protocol.request import Options

Logits = NDArray[np.float32]
Indexes = NDArray[np.intp]

# As good as any colder temperature, and still above zero in float32.
_COLDEST = 1e-30
# The size of the blocks that a lone row is searched in.
LONE_DEPTH = 32


class Row(NamedTuple):
    options: Options
    seed: int
    choice: int
    prompt: Sequence[int]
    output: Sequence[int]
    # A grammar's bit for each token, the lowest first. It overrules `ignore_eos`.
    allowed: bytes | None = None


def draw_from_top(logits: Logits, tokens: Indexes, rows: Sequence[Row]) -> list[int | None]:
    """Draws for many rows at once, from candidates that are sorted best first."""
    settings = [
        (row.options.top_p, row.options.min_p, row.options.temperature, _uniform(row))
        for row in rows
    ]
    top_p, min_p, temperature, uniform = np.array(settings).T[:, :, None]
    scores = (logits - logits[:, :1]).astype(np.float64)
    mass = np.exp(scores).cumsum(axis=1)
    cut = scores < np.log(min_p)
    cut[:, 1:] |= (mass[:, :-1] >= top_p * mass[:, -1:]) & (top_p < 1)
    scores[cut] = -np.inf
    mass = np.exp(scores / temperature).cumsum(axis=1)
    picks = (mass > uniform * mass[:, -1:]).argmax(axis=1)
    drawn = tokens[np.arange(len(rows)), picks].tolist()
    return [t if isfinite(best) else None for t, best in zip(drawn, logits[:, 0], strict=True)]


def draw_alone(logits: Logits, row: Row) -> int | None:
    """`draw_from_top` for one row. After a decode, each numpy call costs more than this Python."""
    options, k = row.options, row.options.top_k
    maxima = logits[: len(logits) // LONE_DEPTH * LONE_DEPTH].reshape(LONE_DEPTH, -1).max(axis=0)
    maxima.partition(-k)
    # Negated, so that a NaN is among them.
    (tokens,) = (~(logits < maxima[-k])).nonzero()
    values = logits[tokens].tolist()
    best = max(values)
    if not isfinite(best) or any(map(isnan, values)):
        return None
    ranked = sorted(zip(values, tokens.tolist(), strict=True), reverse=True)[:k]
    weights = [exp(value - best) for value, _ in ranked]
    kept = sum(weight >= options.min_p for weight in weights)
    if options.top_p < 1:
        mass = list(accumulate(weights))
        kept = min(kept, bisect_left(mass, options.top_p * mass[-1]) + 1)
    mass = list(accumulate(exp((value - best) / options.temperature) for value, _ in ranked[:kept]))
    return int(ranked[bisect_right(mass, _uniform(row) * mass[-1])][1])


def draw_among(logits: Logits, tokens: Indexes, row: Row) -> int | None:
    """Draws from a few allowed tokens. A row that is nearly all -inf would partition slowly."""
    options, values = row.options, logits[tokens]
    if not len(tokens):
        return None
    if len(tokens) == 1 or options.temperature == 0 or options.top_k == 1:
        best = values.argmax()
        return int(tokens[best]) if isfinite(values[best]) else None
    if k := min(options.top_k, len(tokens)):
        top = values.argpartition(-k)[-k:]
        top = top[values[top].argsort()[::-1]]
        tokens, values = tokens[top], values[top]
    drawn = draw_from_all(values, row)
    return None if drawn is None else int(tokens[drawn])


def draw_from_all(logits: Logits, row: Row) -> int | None:
    """Draws for a row with no top-k. Only top-p sorts, and only the tokens that it might keep."""
    options = row.options
    best = logits.max()
    if not isfinite(best):
        return None
    scores = np.subtract(logits, best, out=logits)
    floor = float(np.log(options.min_p))
    if options.top_p < 1:
        total = float(np.exp(scores).sum())
        # All the tokens under this weight together hold less than the mass that top-p drops.
        negligible = (1 - options.top_p) * total / len(scores)
        tokens = np.flatnonzero(scores >= max(floor, min(0, float(np.log(negligible)))))
        tokens = tokens[scores[tokens].argsort()[::-1]]
        mass = np.exp(scores[tokens]).cumsum(dtype=np.float64)
        tokens = tokens[: mass.searchsorted(options.top_p * total) + 1]
    elif options.min_p > 0:
        tokens = np.flatnonzero(scores >= floor)
    else:
        return _draw(scores, row)
    return int(tokens[_draw(scores[tokens], row)])


def gumbel_noise(seed: int, choice: int, count: int) -> NDArray[np.float32]:
    """Add it to log-weights, and the largest is a draw by those weights."""
    bits = np.frombuffer(shake_128(b"%d %d" % (seed, choice)).digest(4 * count), "<u4")
    return np.asarray(-np.log(-np.log((bits + 0.5) * 2.0**-32)), np.float32)


def _draw(scores: Logits, row: Row) -> int:
    """Picks a run of scores, then an index in it: plain sums are far quicker than a running one."""
    scores /= max(row.options.temperature, _COLDEST)
    weights = np.exp(scores, out=scores)
    size = isqrt(len(weights))
    run, uniform = _locate(
        np.add.reduceat(weights, np.arange(0, len(weights), size)), _uniform(row)
    )
    return run * size + _locate(weights[run * size : (run + 1) * size], uniform)[0]


def _locate(weights: NDArray[np.float32], fraction: float) -> tuple[int, float]:
    """The weight in which this fraction of the total falls, and how far into it."""
    mass = weights.cumsum(dtype=np.float64)
    # Rounding must not carry the point past the last weight that is not zero.
    point = min(fraction, 1 - 2**-53) * mass[-1]
    index = int(mass.searchsorted(point, "right"))
    return index, float((point - (mass[index - 1] if index else 0)) / weights[index])


def _uniform(row: Row) -> float:
    """A number in [0, 1). Changing it changes every seeded answer."""
    digest = blake2b(b"%d %d %d" % (row.seed, row.choice, len(row.output)), digest_size=8).digest()
    return (int.from_bytes(digest) >> 11) * 2.0**-53
