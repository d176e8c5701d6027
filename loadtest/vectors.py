"""Vectors that are clustered as text embeddings are, with near-duplicates planted among them."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

Vectors = NDArray[np.float32]

DIMENSIONS = 384
_BLOCK_ROWS = 1000
_TOPICS, _ROWS_A_THEME = 200, 50
_PLANTED_SHARE = 0.1
_POOL_ROWS = 10_000


def clustered(rows: int, threshold: float, seed: int = 0) -> Iterator[Vectors]:
    """Unit vectors, in blocks.

    Unrelated rows have a similarity near 0.15, rows of one topic near 0.5, and rows of one theme
    0.7 to 0.93. A few themes are far larger than the rest. One row in ten is a copy of an earlier
    one, moved to within 0.01 of the threshold: half of them above it, and half below.
    """
    random = np.random.default_rng(seed)
    # A few directions carry most of the variance, and they are not the axes.
    spectrum = (np.arange(DIMENSIONS) + 10.0) ** -0.5
    turn = np.linalg.qr(random.normal(size=(DIMENSIONS, DIMENSIONS)))[0]
    mixing = (spectrum[:, None] * turn).astype(np.float32)

    def around(centers: Vectors, similarity: NDArray[np.float64] | float) -> Vectors:
        away = random.standard_normal(centers.shape, np.float32) @ mixing
        away -= centers * (away * centers).sum(1, keepdims=True)
        away /= np.linalg.norm(away, axis=1, keepdims=True)
        cosine = np.reshape(similarity, (-1, 1)).astype(np.float32)
        moved: Vectors = centers * cosine + away * np.sqrt(1 - cosine**2)
        return moved

    topics = around(np.tile(turn[-1].astype(np.float32), (_TOPICS, 1)), 0.55)
    count = max(1, rows // _ROWS_A_THEME)
    themes = around(topics[random.integers(_TOPICS, size=count)], 0.78)
    tightness = np.sqrt(random.uniform(0.7, 0.93, count))
    shares = 1 / (np.arange(count) + 20)
    pool = np.empty((_POOL_ROWS, DIMENSIONS), np.float32)  # an even sample of the rows so far
    for start in range(0, rows, _BLOCK_ROWS):
        chosen = random.choice(count, min(_BLOCK_ROWS, rows - start), p=shares / shares.sum())
        block = around(themes[chosen], tightness[chosen])
        if start:
            at = np.flatnonzero(random.random(len(block)) < _PLANTED_SHARE)
            originals = pool[random.integers(min(start, _POOL_ROWS), size=len(at))]
            similarity = threshold + random.uniform(-0.01, 0.01, len(at))
            block[at] = around(originals, similarity.clip(max=1))
        places = np.arange(start, start + len(block))
        places = np.where(places < _POOL_ROWS, places, random.integers(places + 1))
        pool[places[places < _POOL_ROWS]] = block[places < _POOL_ROWS]
        yield block
