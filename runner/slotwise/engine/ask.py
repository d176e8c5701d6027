"""One call of `Step.ask`: the draws and scores that it is for, and who reads each."""

from collections.abc import Callable

from slotwise.engine.backend import DRAWN, Answers, Scores, Scoring, Step
from slotwise.engine.request_state import Choice

Reader = Callable[[list[Scores]], None]

# Near a bound, so many are searched for the token that the model would take without it.
_LIKELIEST = 20


class Ask:
    _wait: Callable[[], Answers]

    def __init__(self, step: Step, rows: dict[Choice, int]) -> None:
        self.step = step
        # Those that draw a token, and from which rows.
        self.rows = rows
        # After the wait, the scores of the drawn tokens whose choices want them.
        self.token_scores: dict[Choice, Scores] = {}
        self._scorings: list[Scoring] = []
        self._readers: list[tuple[Reader, slice]] = []

    def score(self, scorings: list[Scoring], reader: Reader) -> None:
        start = len(self._scorings)
        self._scorings += scorings
        self._readers.append((reader, slice(start, len(self._scorings))))

    def send(self) -> None:
        rows, kept = self.rows, self.token_scores
        if scored := [choice for choice in rows if choice.wants_scores]:
            self.score(
                [Scoring(rows[choice], [DRAWN], choice.options.logprobs or 0) for choice in scored],
                lambda scores: kept.update(zip(scored, scores, strict=True)),
            )
        for choice in (bounded := [each for each in rows if each.rules and each.is_near_bound]):
            self.score([Scoring(rows[choice], [], _LIKELIEST)], choice.check_bound)
        states = [choice.sampling() for choice in rows]
        keep = bool(scored or bounded)
        self._wait = self.step.ask(list(rows.values()), states, self._scorings, keep=keep)

    def wait(self) -> list[int]:
        """Hands the scores to their readers, and returns a token for each of `rows`."""
        tokens, scores = self._wait()
        for reader, theirs in self._readers:
            reader(scores[theirs])
        return tokens
