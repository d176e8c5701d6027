"""Finds the label that wins after one text, from as few rows of logits as will prove it.

A spelling's log-probability is the sum over its tokens and the end of the answer. The sum over
those scored so far is a bound from above, so the best spelling has won once it is scored in full.
Until then it is the one to score further: a best-first search, with an exact result.

A temperature adds Gumbel noise to each label, which makes the winner a draw by the labels'
tempered probabilities. The noise is a function of seed and choice, so a replay draws the same.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from slotwise.engine.core.sequence import TokenArray, common_length
from slotwise.engine.draws import Indexes, Logits, gumbel_noise
from slotwise.engine.labels import END, Labels
from slotwise.engine.scores import FLOOR, log_total, score
from slotwise_protocol.messages import Candidate, Score
from slotwise_protocol.request import Options


class Probe(NamedTuple):
    """Tokens to try after the text. Logits are wanted after the first `known`, and from then on."""

    tokens: TokenArray
    known: int


class Label(NamedTuple):
    text: str
    tokens: list[int]
    # What each token adds to the text, which leaves out a space that the spelling put in front.
    pieces: list[bytes]
    # One for each token that fits the window, if they were asked for.
    scores: list[Score]


class Search:
    def __init__(
        self, labels: Labels, options: Options, seed: int, endings: Indexes, room: int
    ) -> None:
        """`room` is how many tokens the window has left. No label is scored beyond it."""
        self.rows = 0
        self.broken = False
        self._labels = labels
        self._options = options
        self._seed = seed
        self._endings = endings
        self._biases = labels.biases(options.logit_bias)[labels.label_of]
        self._offsets: dict[int, NDArray[np.float32]] = {}
        # For each spelling: the tokens that fit, those scored (END counts), and their sum.
        self._lengths = np.minimum(labels.lengths, room)
        self._known = np.zeros_like(labels.lengths)
        self._bounds = np.zeros(len(labels.lengths), np.float32)
        # The spellings under the probes handed out since the last row came in.
        self._claimed = np.zeros(len(labels.lengths), np.bool_)
        # Only for a request that wants scores: each token's, and the likeliest after each prefix.
        self._scoring = options.logprobs is not None
        self._logprobs = np.zeros(len(labels.tokens) if self._scoring else 0, np.float32)
        self._tops: dict[bytes, list[Candidate]] = {}

    @np.errstate(all="ignore")
    def learn(self, prefix: TokenArray, logits: Logits) -> None:
        """Takes in the logits that follow `prefix`. Those of its own prefixes must be known."""
        labels, under = self._labels, self._labels.under(prefix)
        if self._known[under.start] > len(prefix):
            return
        total = log_total(logits)
        if not np.isfinite(total):
            self.broken = True
            return
        places = labels.starts[under] + len(prefix)
        tokens = labels.tokens[places]
        values = logits[tokens]
        if tokens[0] == END:
            values[0] = np.logaddexp.reduce(logits[self._endings])
        logprobs = np.maximum(values - total, FLOOR)
        self._bounds[under] += logprobs
        self._known[under] += 1
        self._claimed[:] = False
        self.rows += 1
        if self._scoring:
            self._logprobs[places], top = logprobs, self._options.logprobs or 0
            self._tops[prefix.tobytes()] = score(labels.tokenizer, logits, 0, top).top

    def advance(self, choice: int) -> Label | Probe:
        """The label that has won for this choice, or else what to try next."""
        best = int(self._values(choice).argmax())
        if not self._is_whole(best):
            return next(self.probes(choice), None) or self._claim(best)
        self._offsets.pop(choice, None)
        return self._label(best)

    def probes(self, choice: int) -> Iterator[Probe]:
        """What may yet win for this choice and is not being tried already, best first."""
        values = self._values(choice)
        while True:
            values[self._claimed] = -np.inf
            best = int(values.argmax())
            if self._claimed[best] or self._is_whole(best):
                return
            yield self._claim(best)

    def _is_whole(self, index: int) -> bool:
        return bool(self._known[index] > self._lengths[index])

    def _values(self, choice: int) -> NDArray[np.float32]:
        labels, temperature = self._labels, self._options.temperature
        if not temperature:
            return self._bounds + self._biases
        if choice not in self._offsets:
            noise = gumbel_noise(self._seed, choice, len(labels.texts))
            self._offsets[choice] = self._biases + temperature * noise[labels.label_of]
        return self._bounds + self._offsets[choice]

    def _claim(self, index: int) -> Probe:
        """Goes as far as the next fork, but at most doubles what is known, as it may be wasted."""
        labels, known = self._labels, int(self._known[index])
        tokens = labels.spelling(index)
        under = labels.under(tokens[:known])
        self._claimed[under] = True
        fork = common_length(labels.spelling(under.start), labels.spelling(under.stop - 1))
        return Probe(tokens[: min(fork, 2 * known, self._lengths[index])], known)

    def _label(self, index: int) -> Label:
        labels, scores = self._labels, []
        spelling, tokenizer = labels.spelling(index), labels.tokenizer
        # An answer has at least one token, so an empty label is an end token.
        tokens = list(spelling) or [min(tokenizer.end_tokens, default=0)]
        text, pieces = labels.texts[labels.label_of[index]], list(map(tokenizer.piece, tokens))
        if b"".join(pieces) == f" {text}".encode():
            pieces[0] = pieces[0][1:]
        if self._scoring:
            for depth, token in enumerate(tokens[: self._known[index]]):
                logprob = float(self._logprobs[labels.starts[index] + depth])
                top = self._tops[spelling[:depth].tobytes()]
                scores.append(Score(Candidate(token, pieces[depth], logprob), top))
        return Label(text, tokens, pieces, scores)
