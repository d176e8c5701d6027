"""Decides which drafts ride in a decode step.

It goes by the first estimate of costs and never by a measured one, as a lone request must repeat.
"""

from slotwise.engine.core.costs import Shape
from slotwise.engine.core.limits import Limits
from slotwise.engine.core.pool import Pool
from slotwise.engine.core.sequence import Sequence, TokenArray

# With more sequences than these, a pass is too well used for drafts to pay.
MAX_SEQUENCES = 8
MIN_HIT_RATE = 0.5
DRAFT_TOKENS = (3, 7, 15, 31)
# Drafts must promise this much, since the estimate of their cost is rough.
MIN_GAIN = 1.25


def choose_drafts(
    limits: Limits, pool: Pool, decoding: list[Sequence]
) -> tuple[dict[Sequence, TokenArray], Shape] | None:
    """The drafts that give the most tokens a second, and the shape of the batch with them."""
    if limits.forks != "anywhere" or len(decoding) > MAX_SEQUENCES:
        return None
    guesses = {s: s.drafter.draft(s.tokens)[: s.growth_left] for s in decoding if s.output}
    drafts = {s: ids for s, ids in guesses.items() if ids and s.drafter.hit_rate > MIN_HIT_RATE}
    if not drafts:
        return None
    # A draft may evict cache, but is never worth a preemption.
    room = min(limits.batch_outputs, limits.cells - pool.cells_held(decoding))
    offers = []
    for size in (0, *DRAFT_TOKENS):
        shape, likely_tokens = Shape(), 0.0
        for sequence in decoding:
            count = 1 + min(size, len(drafts.get(sequence, ())))
            shape = shape.plus(sequence.computed, count, count, sequence.computed)
            likely_tokens += sum(sequence.drafter.hit_rate**ahead for ahead in range(count))
        if not size or shape.tokens <= room:
            seconds = limits.costs.seconds(limits.costs.work(shape, pool.ledger.used))
            offers.append((seconds / likely_tokens * (MIN_GAIN if size else 1), size, shape))
    _, size, shape = min(offers)
    return {sequence: draft[:size] for sequence, draft in drafts.items()}, shape
