"""Runs the probes of label searches, as sequences that the scheduler treats like any other.

A sequence that has come to its label tries one probe after another in its own slot, and so keeps
its place in the order and the cells of its prompt. While nobody waits, idle slots try more probes
beside it. Those helpers last for one step, so no queue, limit or status ever counts them.
"""

from collections.abc import Iterator
from itertools import islice

from slotwise.engine.core.pool import Pool
from slotwise.engine.core.sequence import Sequence
from slotwise.engine.draws import Logits
from slotwise.engine.label_search import Label, Probe, Search

# Helpers fill a step up to this many sequences. Beyond it, a token costs no less in a larger batch.
MAX_SEQUENCES = 64
# A helper's probe may prove needless, so a search gets this many, and one for each row it has had.
FIRST_HELPERS = 2


class Prober:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._searches: dict[Sequence, Search] = {}
        self._helpers: dict[Sequence, Search] = {}

    def __len__(self) -> int:
        return len(self._searches)

    def begin(self, sequence: Sequence, search: Search, logits: Logits) -> None:
        """`logits` follow the sequence's last token."""
        self._searches[sequence] = search
        self._pool.mark_stem(sequence)
        self.learn(sequence, sequence.stem - 1, logits[None])

    def forget(self, sequence: Sequence) -> None:
        self._searches.pop(sequence, None)

    def learn(self, sequence: Sequence, position: int, logits: Logits) -> None:
        """Takes in the rows of a probe, from `position` on."""
        search = self._searches.get(sequence) or self._helpers[sequence]
        for end, row in enumerate(logits, position + 1):
            search.learn(sequence.tokens[sequence.stem : end], row)

    def advance(self) -> Iterator[tuple[Sequence, Label | None]]:
        """Moves on those whose probe is done. Yields those that end, with None for bad logits."""
        for sequence in list(self._searches):
            # The end of one choice may have ended its whole request.
            search = self._searches.get(sequence)
            if search is None or sequence.computed < len(sequence.tokens):
                continue
            outcome = None if search.broken else search.advance(sequence.choice)
            if isinstance(outcome, Probe):
                sequence.probe(*outcome)
                self._pool.reseat(sequence)
            else:
                self.forget(sequence)
                yield sequence, outcome

    def start_helpers(self) -> None:
        pool = self._pool
        idle = min(pool.idle_slots(), MAX_SEQUENCES - len(pool.running))
        share = -(-idle // len(self._searches))
        for sequence, search in self._searches.items():
            count = min(share, idle - len(self._helpers), FIRST_HELPERS + search.rows)
            for probe in islice(search.probes(sequence.choice), max(0, count)):
                helper = sequence.helper()
                helper.probe(*probe)
                match = pool.match(helper)
                if match.length < helper.stem:
                    break
                pool.acquire(helper, match)
                self._helpers[helper] = search

    def end_helpers(self) -> None:
        for helper in self._helpers:
            # One that was preempted is gone already.
            if helper in self._pool.running:
                self._pool.release(helper)
        self._helpers.clear()
