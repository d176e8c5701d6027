"""A token that a grammar forces needs no logits. The next batch computes a run of them."""

from collections.abc import Iterable

from slotwise.engine.grammar import GrammarMatcher, prepare_masks
from slotwise.engine.request_state import Choice
from slotwise.engine.requests import Requests

# For one request in one step, so that a long literal holds no one up and floods no reader.
_FORCED_TOKENS = 256


def take_forced(requests: Requests, advanced: Iterable[Choice]) -> None:
    """Takes what is forced after the tokens just taken, and leaves the next masks ready."""
    choices, taken = [choice for choice in advanced if choice.rules], 0
    while choices := [c for c in choices if not c.ended and c.parser.matcher]:
        matchers = (choice.parser.matcher for choice in choices)
        prepare_masks([matcher for matcher in matchers if isinstance(matcher, GrammarMatcher)])
        choices = [choice for choice in choices if _take_one(requests, choice, taken)]
        taken += 1


def _take_one(requests: Requests, choice: Choice, taken: int) -> bool:
    if choice.ended or (token := forced_token(choice)) is None:
        return False
    if taken >= 4 + _FORCED_TOKENS // (1 + len(requests.states[choice.id].unfinished)):
        return False
    requests.take(choice, token)
    return True


def forced_token(choice: Choice) -> int | None:
    """The token that sampling would be sure to give next, if its logits are not wanted."""
    parser = choice.parser
    if not parser.matcher or parser.choosing or choice.wants_scores:
        return None
    return parser.matcher.only_token()
