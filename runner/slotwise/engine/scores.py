"""Log-probabilities, as the wire has them: of a prompt's tokens, and of one that was drawn."""

from collections.abc import Iterable

from slotwise.engine.backend import Scores, Scoring, Tokenizer
from slotwise.engine.core.sequence import TokenArray
from slotwise_protocol.messages import Candidate, Score, Scored

# The lowest log-probability, as JSON has no infinity.
FLOOR = -9999.0


def candidates(tokenizer: Tokenizer, ids: list[int], logprobs: Iterable[float]) -> list[Candidate]:
    pairs = zip(ids, logprobs, strict=True)
    return [Candidate(t, tokenizer.shown(t), max(FLOOR, float(value))) for t, value in pairs]


def token_score(tokenizer: Tokenizer, token: int, scores: Scores) -> Score:
    chosen, *others = candidates(tokenizer, [token, *scores.likeliest], scores.logprobs.tolist())
    return Score(chosen, others)


class PromptScores:
    """For a request that asks for the scores of its prompt's tokens."""

    def __init__(self, request_id: int, prompt: TokenArray, top: int, tokenizer: Tokenizer) -> None:
        self._id = request_id
        self._prompt = prompt
        self._top = top
        self._tokenizer = tokenizer

    def first(self) -> Scored:
        """Nothing comes before a prompt's first token, so its score says only its text."""
        (first,) = candidates(self._tokenizer, [self._prompt[0]], [0.0])
        return Scored(self._id, 0, [Score(first, [])])

    def scorings(self, position: int, rows: range) -> list[Scoring]:
        """The rows from `position` on score the tokens of the prompt that follow them."""
        following = self._prompt[position + 1 : position + 1 + len(rows)]
        return [Scoring(row, [t], self._top) for row, t in zip(rows, following, strict=False)]

    def scored(self, position: int, answers: list[Scores]) -> Scored:
        pairs = zip(self._prompt[position + 1 :], answers, strict=False)
        return Scored(self._id, position + 1, [token_score(self._tokenizer, *p) for p in pairs])
