"""Chooses the runs of the next batch, by estimated cost.

Decoding sequences all go together. Prompts go in whichever chunks cost least a token, alone or
riding with the decoding ones, as long as no stream is held up for long.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from slotwise.core.costs import Shape, Work
from slotwise.core.ledger import Span
from slotwise.core.limits import Limits
from slotwise.core.pool import Pool
from slotwise.core.sequence import Sequence
from slotwise.core.speculation import choose_drafts
from slotwise.core.step import Run

Batch = dict[Sequence, Run]

# Between two decode steps, prefill may take this many times as long as one of them.
PREFILL_SHARE = 5
# Sizes to try below a tile, for when a whole one would hold the streams up.
SMALL_CHUNK_TOKENS = (1, 2, 4, 8, 12, 16, 32)
# A chunk that costs this many times its tokens waits some steps, if so many are decoding that
# more are likely to come.
MAX_WASTE = 3.0
GATHER_STEPS, GATHER_SEQUENCES = 3, 8
# A stream with a tail this short to compute, such as a grammar forces, is not held up either.
MAX_TAIL_TOKENS = 256


class Offer(NamedTuple):
    """A batch of `shape` that ends with `tokens` of the prompt at `prompt_index`."""

    # For each prompt token, leaving out the attention that it would need in any batch.
    token_s: float
    extra_s: float
    rides: bool
    prompt_index: int
    tokens: int
    shape: Shape


class Shaper:
    def __init__(self, limits: Limits, pool: Pool) -> None:
        self._costs = limits.costs
        self._measured = replace(limits.costs)
        self._limits = limits
        self._pool = pool
        # Of the batch last shaped: its work, and whether decoding sequences sit it out.
        self._work = Work(1, 0, 0, 0, 0, 0)
        self._holds_up = False
        self._held_up_s = 0.0
        self._gathered_steps = 0
        # The streams that had a tail when a prompt last ran, and their lengths then.
        self._passed_over: dict[Sequence, int] = {}

    def shape(self, order: list[Sequence]) -> Batch:
        if not order:
            return {}
        decoding = [s for s in order if len(s.tokens) - s.computed == 1]
        positions = [sequence.computed for sequence in decoding]
        self._holds_up = False
        # Shapes change rounding, and a request that runs alone should give the same text each time.
        self._costs = self._measured if len(order) > 1 else self._limits.costs
        if len(decoding) < len(order):
            prefilling = self._prefilling(order)
            offer = self._best_offer(decoding, positions, prefilling)
            # The first in the order, such as an urgent request, never waits for company.
            if offer and (order[0] in prefilling or not self._gathers(offer, decoding)):
                self._gathered_steps = 0
                self._holds_up = bool(decoding) and not offer.rides
                batch = self._single_tokens(decoding) if offer.rides else {}
                for index, sequence in enumerate(prefilling[: offer.prompt_index + 1]):
                    count = offer.tokens if index == offer.prompt_index else _chunk_limit(sequence)
                    batch[sequence] = self._chunk(sequence, count)
                if not all(map(_is_stream, batch)):
                    self._passed_over = {s: len(s.tokens) for s in prefilling if _is_stream(s)}
                return self._noted(batch, offer.shape)
        elif drafted := choose_drafts(self._limits, self._pool, decoding):
            batch, (drafts, shape) = self._single_tokens(decoding), drafted
            for sequence, draft in drafts.items():
                tokens = batch[sequence].tokens + draft
                batch[sequence] = batch[sequence]._replace(tokens=tokens, outputs=len(tokens))
            return self._noted(batch, shape)
        return self._noted(self._single_tokens(decoding), Shape.of_single_tokens(positions, 0))

    def charge(self, took_s: float | None) -> None:
        """Notes that the batch last shaped was decoded."""
        self._held_up_s = self._held_up_s + self._costs.seconds(self._work) if self._holds_up else 0
        if took_s and self._costs is self._measured:
            self._measured = self._measured.corrected(self._work, took_s)

    def _prefilling(self, order: list[Sequence]) -> list[Sequence]:
        """A tail waits behind one chunk of a prompt at most."""
        prefilling = [s for s in order if len(s.tokens) - s.computed > 1]
        prefilling.sort(key=lambda sequence: not sequence.favoured)
        owed = [s for s in prefilling if self._passed_over.get(s) == len(s.tokens)]
        return [s for s in owed if _is_stream(s)] or prefilling

    def _best_offer(
        self, decoding: list[Sequence], positions: list[int], prefilling: list[Sequence]
    ) -> Offer | None:
        """None if it is the turn of the decoding sequences alone."""
        if not decoding:
            return self._best_without_decoding(prefilling)
        offers = list(self._offers(prefilling, Shape(), set(), 0.0, SMALL_CHUNK_TOKENS))
        counted: set[Span] = set()
        held = self._pool.ledger.cells_of(map(self._pool.running.__getitem__, decoding), counted)
        riders = Shape.of_single_tokens(positions, held)
        decode_s = self._seconds(riders)
        offers += self._offers(prefilling, riders, counted, decode_s)
        allowed_s = PREFILL_SHARE * decode_s
        best = _cheapest(offers, allowed_s)
        return None if self._held_up_s and self._held_up_s + best.extra_s > allowed_s else best

    def _best_without_decoding(self, prefilling: list[Sequence]) -> Offer:
        """Only a stream with a tail can then be held up, and only by a prompt."""
        tails = [s.computed for s in prefilling if _is_stream(s)]
        if not 0 < len(tails) < len(prefilling):
            return min(self._offers(prefilling, Shape(), set(), 0.0))
        offers = list(self._offers(prefilling, Shape(), set(), 0.0, SMALL_CHUNK_TOKENS))
        return _cheapest(offers, PREFILL_SHARE * self._seconds(Shape.of_single_tokens(tails, 0)))

    def _gathers(self, offer: Offer, decoding: list[Sequence]) -> bool:
        """Whether a wasteful chunk should sit out a step, for later arrivals to join it."""
        wasteful = offer.token_s > MAX_WASTE * self._costs.prices.tokens
        if wasteful and len(decoding) >= GATHER_SEQUENCES and self._gathered_steps < GATHER_STEPS:
            self._gathered_steps += 1
            return True
        return False

    def _offers(
        self,
        prefilling: list[Sequence],
        base: Shape,
        counted: set[Span],
        base_s: float,
        small_sizes: tuple[int, ...] = (),
    ) -> Iterator[Offer]:
        """Adds prompts to `base` in order, and prices each place where the batch might end."""
        limits, tile = self._limits, self._costs.tile_tokens
        riders, riders_pairs = base.tokens, base.pairs
        stride = max(tile, limits.batch_tokens // 4)
        first_tile = riders - riders % tile + tile
        stops = {*small_sizes, first_tile, *range(first_tile + tile, limits.batch_tokens, stride)}
        for index, sequence in enumerate(prefilling):
            position, whole = sequence.computed, _chunk_limit(sequence)
            silent = max(0, sequence.reusable - position)
            most = min(
                whole,
                limits.batch_tokens - base.tokens,
                silent + limits.batch_outputs - base.outputs,
            )
            if not most:
                return
            held = self._pool.ledger.cells_of([self._pool.running[sequence]], counted)
            counts = sorted(stop - base.tokens for stop in stops if 0 < stop - base.tokens < most)
            for count in (*counts, most):
                shape = base.plus(position, count, max(0, count - silent), held)
                extra_s = self._seconds(shape) - base_s
                needed_s = (shape.pairs - riders_pairs) * self._costs.prices.tile_pairs
                token_s = (extra_s - needed_s) / (shape.tokens - riders)
                yield Offer(token_s, extra_s, riders > 0, index, count, shape)
            if most < whole:
                return
            base = shape

    def _single_tokens(self, sequences: list[Sequence]) -> Batch:
        slots = self._pool.running
        return {s: Run(slots[s], s.computed, s.tokens[-1:], 1) for s in sequences}

    def _chunk(self, sequence: Sequence, count: int) -> Run:
        position = sequence.computed
        outputs = max(0, position + count - max(position, sequence.reusable))
        tokens = sequence.tokens[position : position + count]
        return Run(self._pool.running[sequence], position, tokens, outputs)

    def _noted(self, batch: Batch, shape: Shape) -> Batch:
        self._work = self._costs.work(shape, self._pool.ledger.used)
        return batch

    def _seconds(self, shape: Shape) -> float:
        return self._costs.seconds(self._costs.work(shape, self._pool.ledger.used))


def _cheapest(offers: list[Offer], allowed_s: float) -> Offer:
    return min((offer for offer in offers if offer.extra_s <= allowed_s), default=offers[0])


def _is_stream(sequence: Sequence) -> bool:
    return bool(sequence.output) and len(sequence.tokens) - sequence.computed <= MAX_TAIL_TOKENS


def _chunk_limit(sequence: Sequence) -> int:
    """The tokens that it has left to compute before its next checkpoint, or in all."""
    return min([len(sequence.tokens), *sequence.checkpoints[:1]]) - sequence.computed
