"""Log-probabilities, as chats ask for them and show them in both dialects."""

from collections.abc import Iterable

from msgspec import Raw, json

from slotwise.api.refusals import refusal
from slotwise_protocol.messages import Candidate, Score

MAX_ALTERNATIVES = 20


def alternatives(logprobs: bool | int | None, top_logprobs: int | None) -> int | None:
    """How many to score beside each token, or None for no scores. Text completions say a number."""
    for field, count in (("logprobs", logprobs), ("top_logprobs", top_logprobs)):
        if not 0 <= (count or 0) <= MAX_ALTERNATIVES:
            raise refusal(field, f"0 to {MAX_ALTERNATIVES} alternatives can be scored")
    if logprobs is None or logprobs is False:
        if top_logprobs:
            raise refusal("top_logprobs", "it needs logprobs to be true")
        return None
    return top_logprobs or (0 if logprobs is True else logprobs)


def token_scores(scores: Iterable[Score]) -> list[Raw]:
    """Each is encoded at once, as its JSON is a fifth of the size of its objects."""
    return [
        Raw(json.encode(_shown(score.chosen) | {"top_logprobs": list(map(_shown, score.top))}))
        for score in scores
    ]


def _shown(candidate: Candidate) -> dict[str, object]:
    token = candidate.piece.decode(errors="replace")
    return {"token": token, "logprob": candidate.logprob, "bytes": list(candidate.piece)}
