"""Attention against numpy, with a batch's work cut as the backend cuts it."""

from array import array

import numpy as np
import pytest

from slotwise.engine.core.step import Run
from slotwise.kernels.cuda import attention
from slotwise.kernels.cuda.attention import PIECES, SEGMENT, Attention, Heads, Work
from slotwise.kernels.cuda.batch import PASSES, BatchLayout, BatchWriter
from slotwise.kernels.cuda.device import download, upload
from slotwise.kernels.cuda.pool import CellTable

SLOTS, WINDOW, TOKENS = 8, 2 * SEGMENT + 200, 64


class Rig:
    """A cell's numbers, and a query's, follow from its position, so all slots hold one text."""

    def __init__(self, device, layer, sinks=False, tokens=TOKENS):
        self.device, self.layer, self.tokens = device, layer, tokens
        rng, (heads, kv_heads, width) = np.random.default_rng(0), layer.heads
        self.queries = rng.normal(0, 2 * width**-0.5, (WINDOW, heads, width)).astype(np.float16)
        self.keys, self.values = rng.normal(0, 1, (2, WINDOW, kv_heads, width)).astype(np.float16)
        self.sinks = rng.normal(4, 1, heads).astype(np.float32) if sinks else None

    def expected(self, position):
        (_, window, softcap), group = self.layer, self.layer.heads.group
        seen = slice(max(0, position + 1 - window) if window else 0, position + 1)
        keys, values = (
            each[seen].repeat(group, 1).astype(float) for each in (self.keys, self.values)
        )
        scores = np.einsum("hw,phw->ph", self.queries[position].astype(float), keys)
        weights = np.exp(softcap * np.tanh(scores)) if softcap else np.exp2(scores)
        total = weights.sum(0) + (0 if self.sinks is None else np.exp(self.sinks))
        return np.einsum("ph,phw->hw", weights, values) / total[:, None]

    def attend(self, *runs):
        """A run is its position, its length, and how much it shares with the first."""
        device, heads, table = self.device, self.layer.heads, CellTable(3 * WINDOW, SLOTS, WINDOW)
        for slot, (position, _, shared) in enumerate(runs):
            if shared:
                table.fork(0, slot, shared)
            table.extend(np.full(position - shared, slot), np.arange(shared, position, dtype="i4"))
        layout = BatchLayout(self.tokens, [heads])
        words = device.allocate(np.int32, layout.size)
        batch = [Run(slot, at, array("i", [0] * n), 0) for slot, (at, n, _) in enumerate(runs)]
        BatchWriter(device, layout, words).send(batch, table)
        # A cell that is not in use must not be read.
        pools = np.full((2, len(table.owners), *heads[1:]), np.nan, np.float16)
        for cells, length in zip(table.cells, table.lengths, strict=True):
            pools[:, cells[:length]] = self.keys[:length], self.values[:length]
        positions = [at + offset for at, n, _ in runs for offset in range(n)]
        lists = {name: words[span] for name, span in layout.spans.items()}
        work = Work(
            tuple(lists[heads, which, "count"] for which in PASSES),
            tuple(lists[heads, which] for which in PASSES),
            *(lists[name] for name in ("order", "positions", "first_pieces")),
            upload(device, table.cells),
            device.allocate(np.float32, layout.most_pieces, heads.queries * heads.width),
            device.allocate(np.float32, layout.most_pieces, heads.queries, 2),
        )
        queries = self.queries[positions]
        inputs = queries, pools[0], None, pools[1], None, self.sinks, np.full_like(queries, np.nan)
        arrays = tuple(None if each is None else upload(device, each) for each in inputs)
        device.run(attention.launches(device, self.layer, work, arrays, self.tokens))
        self.pieces = download(device, lists[heads, PIECES, "count"])[0]
        return positions, download(device, arrays[-1])

    def check(self, *runs):
        positions, found = self.attend(*runs)
        for position, row in zip(positions, found, strict=True):
            np.testing.assert_allclose(row, self.expected(position), atol=3e-3)
        return dict(zip(positions, found, strict=True))


@pytest.mark.parametrize(
    ("heads", "window", "softcap", "sinks"),
    [
        (Heads(2, 2, 64), 0, 0.0, False),
        (Heads(6, 2, 80), 70, 0.0, True),
        (Heads(16, 1, 128), 0, 2.5, False),
        (Heads(7, 1, 256), 100, 0.0, False),
        (Heads(16, 1, 512), 0, 0.0, True),
    ],
)
def test_prompts_and_streams_on_a_shared_prefix(device, heads, window, softcap, sinks):
    rig = Rig(device, Attention(heads, window, softcap), sinks)
    found = rig.check((140, 1, 0), (139, 3, 135), (150, 1, 130), (0, 1, 0), (60, 6, 0))
    assert rig.pieces
    if device.capability:
        alone = rig.check((100, 60, 0))
        assert all(np.array_equal(found[at], alone[at]) for at in (139, 140, 141, 150))


@pytest.mark.parametrize("window", [0, SEGMENT + 100])
def test_a_long_text_gives_the_same_however_its_work_is_shared(device, window):
    layer, at = Attention(Heads(4, 1, 128), window, 0.0), 2 * SEGMENT + 70
    rig, crowded = Rig(device, layer), Rig(device, layer, tokens=3)
    in_prompt = rig.check((at - 30, 33, 0))[at]
    assert not rig.pieces
    alone = rig.check((at, 1, 0))[at]
    assert rig.pieces == 3
    shared = crowded.check((at - 2, 1, 0), (at - 1, 1, at - 2), (at, 1, at - 2))[at]
    assert crowded.pieces == 2, "there is no room for a piece for each segment"
    assert not device.capability or (in_prompt.tobytes() == alone.tobytes() == shared.tobytes())


def test_a_prefix_is_read_once_for_all_that_share_it(device):
    rig = Rig(device, Attention(Heads(4, 1, 64), 0, 0.0))
    rig.check((400, 1, 0), *[(390 + slot, 1, 390) for slot in range(1, SLOTS)])
    assert rig.pieces == 1
