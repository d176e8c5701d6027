"""Runs the probes of label searches, as sequences that the scheduler treats like any other.

A sequence that has come to its label tries one probe after another in its own slot, and so keeps
its rank and its prompt's cells. While nobody waits, idle slots try more probes beside it. Those
helpers last for one step, so no queue, limit or status ever counts them.

A probe depends on the scores of the last, so while a search lasts, each step is read at once.
"""

from dataclasses import replace
from functools import partial
from itertools import islice

import msgspec

from slotwise.engine.ask import Ask
from slotwise.engine.backend import Step
from slotwise.engine.core.pool import Pool
from slotwise.engine.core.sequence import Sequence, TokenArray
from slotwise.engine.labels import MAX_SEQUENCES, LabelSearch, Probe
from slotwise.engine.request_state import Choice
from slotwise.engine.requests import NO_LOGITS, Requests


class Prober:
    def __init__(self, pool: Pool, requests: Requests) -> None:
        self._pool = pool
        self._requests = requests
        self.searches: dict[Choice, LabelSearch] = {}
        self._helpers: dict[Sequence, LabelSearch] = {}

    def begin(self, ask: Ask) -> None:
        """Takes out of its draws those that have come to their labels, and scores them instead."""
        rows = {c: row for c, row in ask.rows.items() if c.labels and c.parser.choosing}
        for choice in _choosing_labels(ask.step, rows) if rows else ():
            self.searches[choice] = search = self._search_for(choice)
            self._pool.mark_stem(choice.sequence)
            _score(ask, search, choice.sequence.tokens[:0], ask.rows.pop(choice))

    def score(self, ask: Ask, sequence: Sequence, position: int, rows: range) -> None:
        """Asks for the rows of a probe, from `position` on."""
        search = self._helpers.get(sequence) or self.searches[self._requests.choices[sequence]]
        for end, row in enumerate(rows, position + 1):
            _score(ask, search, sequence.tokens[sequence.stem : end], row)

    def advance(self) -> None:
        """Moves on or ends those whose probe is done."""
        for choice, search in list(self.searches.items()):
            sequence = choice.sequence
            if choice.ended or sequence.computed < len(sequence.tokens):
                continue
            if search.broken:
                self._requests.fail(choice.id, NO_LOGITS)
            elif isinstance(outcome := search.advance(sequence.choice), Probe):
                sequence.probe(*outcome)
                self._pool.reseat(sequence)
            else:
                self._requests.conclude(choice, outcome)
        self._forget_ended()

    def start_helpers(self) -> None:
        self._forget_ended()
        pool = self._pool
        idle = min(pool.idle_slots(), MAX_SEQUENCES - len(pool.running))
        for choice, search in self.searches.items():
            share = -(-idle // len(self.searches))
            count = min(share, idle - len(self._helpers), search.most_helpers)
            for probe in islice(search.probes(choice.sequence.choice), max(0, count)):
                helper = choice.sequence.helper()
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

    def _forget_ended(self) -> None:
        self.searches = {c: search for c, search in self.searches.items() if not c.ended}

    def _search_for(self, choice: Choice) -> LabelSearch:
        sequence, options, labels = choice.sequence, choice.options, choice.labels
        state = self._requests.states[choice.id]
        assert labels
        if state.shared_search and not sequence.output:
            return state.shared_search
        if options.top_k == 1 or state.takes_likeliest:
            options = msgspec.structs.replace(options, temperature=0)
        room = sequence.request.window - len(sequence.tokens)
        endings = labels.endings(sequence.request.prompt)
        search = LabelSearch(labels, options, choice.seed, endings, room)
        if not sequence.output:
            state.shared_search = search
        return search


def _choosing_labels(step: Step, rows: dict[Choice, int]) -> list[Choice]:
    """One with a grammar may think or call a tool instead. A draw of its first token says which."""
    states, others = {}, set()
    for choice in rows:
        if choice.labels and (matcher := choice.parser.matcher):
            allowed = choice.labels.in_mask(matcher.allowed(), allowed=True)
            states[choice] = replace(choice.sampling(), allowed=allowed)
    if states:
        tokens, _ = step.ask([rows[c] for c in states], list(states.values()), [], keep=True)()
        pairs = zip(states, tokens, strict=True)
        others = {c for c, token in pairs if c.labels and token not in c.labels.first_tokens}
    return [choice for choice in rows if choice not in others]


def _score(ask: Ask, search: LabelSearch, prefix: TokenArray, row: int) -> None:
    if scoring := search.scoring(prefix, row):
        ask.score([scoring], partial(search.learn, prefix))
