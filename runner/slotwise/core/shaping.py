"""Chooses the runs of the next batch.

libllama attends per sequence only when all runs of a batch are equally long. Otherwise every
token attends over the cells of all. So a batch is either one token for each decoding sequence,
or prefill chunks that are cheaper together than apart.
"""

from slotwise.core.limits import Limits
from slotwise.core.pool import Pool
from slotwise.core.sequence import Sequence
from slotwise.core.step import Plan, Run

# Between two decode steps, prefill may take this many times as long as one of them.
PREFILL_SHARE = 8
# Smaller chunks would spend most of their time on the forward pass itself.
MIN_CHUNK_TOKENS = 32


class Shaper:
    def __init__(self, limits: Limits, pool: Pool) -> None:
        self._costs = limits.costs
        self._batch_tokens = limits.batch_tokens
        self._batch_outputs = limits.batch_outputs
        self._pool = pool
        self._prefill_cost = 0.0

    def shape(self, order: list[Sequence]) -> dict[Sequence, Run]:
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

    def charge(self, plan: Plan) -> None:
        """Notes a batch that was decoded, which settles whose turn is next."""
        if plan.sampling and all(len(run.tokens) == 1 for run in plan.runs):
            self._prefill_cost = 0.0
        else:
            self._prefill_cost += self._costs.forward_pass + sum(
                len(run.tokens) * (1 + run.position * self._costs.attention) for run in plan.runs
            )

    def _token_cost(self, sequence: Sequence) -> float:
        return 1 + self._pool.computed(sequence) * self._costs.attention

    def _decode(self, sequences: list[Sequence]) -> dict[Sequence, Run]:
        slots = self._pool.running
        return {s: Run(slots[s], len(s.tokens) - 1, s.tokens[-1:], outputs=1) for s in sequences}

    def _prefill(self, sequences: list[Sequence], budget: int) -> dict[Sequence, Run]:
        runs: dict[Sequence, Run] = {}
        tokens = cells = outputs = 0
        for sequence in sequences:
            if tokens == budget or outputs == self._batch_outputs:
                break
            run = self._chunk(sequence, budget - tokens, self._batch_outputs - outputs)
            count = len(run.tokens)
            masked = tokens * run.end + count * cells
            even = all(len(other.tokens) == count for other in runs.values())
            if not even and masked * self._costs.attention > self._costs.forward_pass:
                break
            runs[sequence] = run
            tokens, cells, outputs = tokens + count, cells + run.end, outputs + run.outputs
        return runs

    def _chunk(self, sequence: Sequence, most_tokens: int, most_outputs: int) -> Run:
        position = self._pool.computed(sequence)
        first_output = max(position, sequence.reusable)
        ends = len(sequence.tokens), position + most_tokens, first_output + most_outputs
        end = min(*ends, *sequence.checkpoints[:1])
        tokens = sequence.tokens[position:end]
        return Run(self._pool.running[sequence], position, tokens, max(0, end - first_output))
