"""Log-probabilities, as chats show them in both dialects."""

from collections.abc import Iterable

from msgspec import Raw, json

from slotwise_protocol.messages import Candidate, Score


def token_scores(scores: Iterable[Score]) -> list[Raw]:
    """Each is encoded at once, as its JSON is a fifth of the size of its objects."""
    return [
        Raw(json.encode(_shown(score.chosen) | {"top_logprobs": list(map(_shown, score.top))}))
        for score in scores
    ]


def _shown(candidate: Candidate) -> dict[str, object]:
    token = candidate.piece.decode(errors="replace")
    return {"token": token, "logprob": candidate.logprob, "bytes": list(candidate.piece)}
