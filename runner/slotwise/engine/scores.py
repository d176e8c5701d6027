"""Log-probabilities: the model's own, before any bias, penalty, grammar or temperature."""

import numpy as np
from numpy.typing import NDArray

from slotwise.llama.tokenizer import Tokenizer
from slotwise_protocol.messages import Candidate, Score

# JSON has no infinity.
FLOOR = -9999.0


def log_total(logits: NDArray[np.float32]) -> float:
    """What to take from a logit to make it a log-probability."""
    best = logits.max()
    return float(best + np.log(np.exp(logits - best).sum()))


@np.errstate(all="ignore")
def score(tokenizer: Tokenizer, logits: NDArray[np.float32], token: int, top: int) -> Score:
    offset = log_total(logits)

    def candidate(token: int) -> Candidate:
        return Candidate(token, tokenizer.shown(token), max(FLOOR, float(logits[token]) - offset))

    top = min(top, len(logits))
    likeliest = np.argpartition(logits, -top)[-top:].tolist() if top else []
    ranked = sorted(map(candidate, likeliest), key=lambda each: -each.logprob)
    return Score(candidate(token), ranked)
