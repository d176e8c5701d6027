"""Chooses the runs of the next batch.

libllama attends per sequence only when all runs of a batch are equally long. Otherwise every
token attends over the cells of all. So a batch is either one token for each decoding sequence,
or prefill chunks that are cheaper together than apart.
"""

from slotwise.core.limits import Limits
from slotwise.core.pool import Pool
from slotwise.core.sequence import Sequence
from slotwise.core.step import Run

# Between two decode steps, prefill may take this many times as long as one of them.
PREFILL_SHARE = 8
# Smaller chunks would spend most of their time on the forward pass itself.
MIN_CHUNK_TOKENS = 32


class Shaper:
    def __init__(self, limits: Limits, pool: Pool) -> None:
        self._costs = limits.costs
        self._batch_tokens = limits.batch_tokens
        self._pool = pool
        self._prefill_cost = 0.0

    def shape(self, order: list[Sequence]) -> list[Run]:
        decoding = [sequence for sequence in order if self._pool.pending(sequence) == 1]
        if len(decoding) == len(order):
            return self._decode(decoding)
        prefilling = [sequence for sequence in order if self._pool.pending(sequence) > 1]
        if not decoding:
            return self._prefill(prefilling, self._batch_tokens)
        step_cost = self._costs.forward_pass + sum(self._token_cost(s) for s in decoding)
        allowance = PREFILL_SHARE * step_cost - self._prefill_cost - self._costs.forward_pass
        tokens = int(allowance / self._token_cost(prefilling[0]))
        if tokens < MIN_CHUNK_TOKENS and self._prefill_cost:
            return self._decode(decoding)
        return self._prefill(prefilling, min(max(tokens, MIN_CHUNK_TOKENS), self._batch_tokens))

    def charge(self, runs: tuple[Run, ...]) -> None:
        """Notes a batch that was decoded, which settles whose turn is next."""
        if len(runs[0].tokens) == 1 and runs[0].samples:
            self._prefill_cost = 0.0
        else:
            self._prefill_cost += self._costs.forward_pass + sum(
                len(run.tokens) * (1 + run.position * self._costs.attention) for run in runs
            )

    def _token_cost(self, sequence: Sequence) -> float:
        return 1 + self._pool.computed(sequence) * self._costs.attention

    def _decode(self, sequences: list[Sequence]) -> list[Run]:
        return [self._run(sequence, 1) for sequence in sequences]

    def _prefill(self, sequences: list[Sequence], budget: int) -> list[Run]:
        runs: list[Run] = []
        tokens = cells = 0
        for sequence in sequences:
            if tokens == budget:
                break
            run = self._run(sequence, budget - tokens)
            count = len(run.tokens)
            masked = tokens * (run.position + count) + count * cells
            even = all(len(other.tokens) == count for other in runs)
            if not even and masked * self._costs.attention > self._costs.forward_pass:
                break
            runs.append(run)
            tokens += count
            cells += run.position + count
        return runs

    def _run(self, sequence: Sequence, most: int) -> Run:
        position = self._pool.computed(sequence)
        tokens = sequence.tokens[position : position + most]
        samples = position + len(tokens) == len(sequence.tokens)
        return Run(sequence, self._pool.running[sequence], position, tokens, samples)
