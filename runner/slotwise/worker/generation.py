"""A request inside the engine: its sequences, and the text that their tokens make."""

from array import array

import numpy as np
from numpy.typing import NDArray

from slotwise.core.sequence import Request, Sequence
from slotwise.llama.sampling import Row
from slotwise.llama.scores import score
from slotwise.llama.tokenizer import Tokenizer
from slotwise.text.holdback import Holdback
from slotwise_protocol.errors import ErrorCode, SlotwiseError
from slotwise_protocol.messages import Accepted, Candidate, Delta, Score, Scored, Submit


class Generation:
    def __init__(self, submit: Submit, accepted: Accepted, tokenizer: Tokenizer) -> None:
        self.id = submit.id
        self.started = False
        self._options = options = submit.options
        self._seed = accepted.seed
        self._tokenizer = tokenizer
        request = Request(
            id=submit.id,
            prompt=array("i", accepted.prompt),
            window=accepted.window,
            max_tokens=options.max_tokens,
            shift=options.shift,
            keep=accepted.keep,
            priority=options.priority,
            salt=options.cache_salt,
            scores_from=None if options.prompt_logprobs is None or any(submit.resume) else 0,
        )
        self.wants_scores = options.logprobs is not None
        self._prompt = request.prompt
        self.unfinished = {
            Sequence(request, choice): Holdback(options.stop) for choice in range(options.n)
        }
        for sequence, tokens in zip(list(self.unfinished), submit.resume, strict=False):
            self._replay(sequence, tokens)

    def row(self, sequence: Sequence) -> Row:
        return Row(self._options, self._seed, sequence.choice, self._prompt, sequence.output)

    def opening(self) -> list[Scored]:
        """Nothing comes before a prompt's first token, so its score says only its text."""
        if self._options.prompt_logprobs is None:
            return []
        first = Candidate(self._prompt[0], self._tokenizer.shown(self._prompt[0]), 0.0)
        return [Scored(self.id, 0, [Score(first, [])])]

    def score(self, logits: NDArray[np.float32], token: int) -> Score:
        return score(self._tokenizer, logits, token, self._options.logprobs or 0)

    def scored(self, position: int, logits: NDArray[np.float32]) -> Scored:
        """The logits of the prompt from `position` on score the tokens that follow them."""
        top, following = self._options.prompt_logprobs or 0, self._prompt[position + 1 :]
        scores = [
            score(self._tokenizer, *pair, top) for pair in zip(logits, following, strict=False)
        ]
        return Scored(self.id, position + 1, scores)

    def read(self, sequence: Sequence, token: int) -> tuple[str, bool]:
        """The text that a token releases, and whether the answer stops there."""
        if token in self._tokenizer.end_tokens:
            return "", True
        holdback = self.unfinished[sequence]
        return holdback.push(self._tokenizer.piece(token)), holdback.stopped

    def delta(self, sequence: Sequence, text: str, score: Score | None) -> Delta:
        """Reports the token that the sequence has just taken."""
        token, reason = sequence.output[-1], sequence.finish_reason
        scores = [score] if score else []
        if reason is None:
            return Delta(self.id, sequence.choice, text, [token], scores=scores)
        text += self.unfinished.pop(sequence).flush()
        return Delta(self.id, sequence.choice, text, [token], reason, sequence.shifts, scores)

    def _replay(self, sequence: Sequence, tokens: list[int]) -> None:
        """Rebuilds the state that these tokens left. Their text has been sent already."""
        for token in tokens:
            if sequence.finish_reason:
                raise SlotwiseError(
                    ErrorCode.INVALID_REQUEST, "resume goes on past the end of an answer", "resume"
                )
            sequence.append(token, stops=self.read(sequence, token)[1])
        if sequence.finish_reason:
            del self.unfinished[sequence]
