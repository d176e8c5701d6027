"""Whether a seeded answer and its log-probabilities keep every bit, whatever else runs."""

from collections.abc import Sequence
from random import Random
from typing import Any

import msgspec

from loadtest.client import DEADLINE_S, Endpoint
from loadtest.command import CannotRun
from loadtest.gpu.report import Finding
from loadtest.prompts import prose

# In characters. The longest is computed in several chunks when it is in a crowd.
_LENGTHS = (60, 700, 2500, 7000)
_OTHERS, _ANSWER_TOKENS, _ALTERNATIVES = 120, 32, 5

Answers = list[dict[str, Any]]


class ExactnessCheck:
    def __init__(self, endpoint: Endpoint, scale: float) -> None:
        self._endpoint, self._scale, self._rng = endpoint, scale, Random(0)
        self._prompts = [self._prose(length) for length in _LENGTHS]

    def run(self) -> Finding:
        alone = self._one_by_one("alone")
        cases = {
            "in a crowd": self._in_a_crowd("crowd", share_prefixes=False),
            "in a crowd on one prefix": self._in_a_crowd("sharing", share_prefixes=True),
            "on a cached prompt": self._one_by_one("alone", cached=True),
            "on a cached half": self._on_cached_halves("halves"),
        }
        if faults := [
            f"{case}, {_difference(alone, answers)}"
            for case, answers in cases.items()
            if answers != alone
        ]:
            return Finding.of(False, f"Answers differ {'; '.join(faults)}")
        count = sum(len(answer["tokens"]) for answer in alone)
        return Finding.of(
            True, f"{count} tokens and their scores have the same bits alone, {', '.join(cases)}"
        )

    def _one_by_one(self, salt: str, cached: bool = False) -> Answers:
        return [self._ask([prompt], salt, cached)[0] for prompt in self._prompts]

    def _in_a_crowd(self, salt: str, share_prefixes: bool) -> Answers:
        """The prompts of one request are submitted at the same moment."""
        count, prompts = max(4, round(_OTHERS * self._scale)), self._prompts
        heads = _halves(prompts) if share_prefixes else [""]
        crowd = [
            heads[at % len(heads)] + self._prose(self._rng.randint(40, 1200)) for at in range(count)
        ]
        middle = count // 2
        answers = self._ask([*crowd[:middle], *prompts, *crowd[middle:]], salt)
        return answers[middle : middle + len(prompts)]

    def _on_cached_halves(self, salt: str) -> Answers:
        self._ask([half + self._prose(100) for half in _halves(self._prompts)], salt)
        return self._one_by_one(salt, cached=True)

    def _ask(self, prompts: Sequence[str], salt: str, cached: bool = False) -> Answers:
        """Requests share cells only if they have the same salt."""
        body = {"prompt": prompts, "cache_salt": f"exactness {salt}", "seed": 1, "temperature": 0.8}
        limits = {"max_tokens": _ANSWER_TOKENS, "ignore_eos": True, "logprobs": _ALTERNATIVES}
        data = self._endpoint.fetch("/v1/completions", body | limits, DEADLINE_S)
        if "error" in (reply := msgspec.json.decode(data)):
            raise CannotRun(reply["error"]["message"])
        found = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
        if cached and not found and prompts == self._prompts[-1:]:
            raise CannotRun("the longest prompt found nothing in the cache")
        return [choice["logprobs"] for choice in reply["choices"]]

    def _prose(self, length: int) -> str:
        return prose(self._rng, max(20, round(length * self._scale)))


def _halves(prompts: Sequence[str]) -> list[str]:
    return [prompt[: len(prompt) // 2] for prompt in prompts]


def _difference(expected: Answers, found: Answers) -> str:
    """Where each prompt's answer first differs."""
    places = []
    for number, (one, other) in enumerate(zip(expected, found, strict=True), 1):
        rows = (
            zip(a["token_logprobs"], a["tokens"], a["top_logprobs"], strict=True)
            for a in (one, other)
        )
        for position, (a, b) in enumerate(zip(*rows, strict=True)):
            if a != b:
                places.append(f"prompt {number} from token {position} by {abs(a[0] - b[0]):.1e}")
                break
    return " and ".join(places)
