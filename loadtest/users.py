"""What a load test's users ask for. A request depends on the seed, its kind and its number."""

import math
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from dataclasses import asdict, dataclass, fields
from random import Random
from statistics import fmean
from typing import Any, Self

from loadtest.command import positive
from loadtest.prompts import Kind, LoadRequest, prose

# Out of every ten users.
WEIGHTS: dict[Kind, int] = {"streaming": 4, "plain": 2, "shared": 3, "impatient": 1}
_SYSTEM = "Continue the text."
_PATIENT_USERS = ("StreamingUser", "PlainUser", "SharedPrefixUser")


@dataclass(frozen=True)
class UserMix:
    # Ranges stay text, since locust shows its options in a form and sends them to its workers.
    prompt_tokens: str = "40-200"
    output_tokens: str = "16-112"
    shared_tokens: int = 400
    choices: int = 1
    chars_per_token: float = 4.5
    seed: int = 0

    @classmethod
    def of(cls, options: Namespace, **defaults: Any) -> Self:
        given = {field.name: getattr(options, field.name) for field in fields(cls)}
        return cls(**defaults | {k: v for k, v in given.items() if v is not None})

    def flags(self) -> list[str]:
        return [f"--{name.replace('_', '-')}={value}" for name, value in asdict(self).items()]

    def request(self, kind: Kind, number: int) -> LoadRequest:
        rng = Random(f"{self.seed}:{number}")
        system = _SYSTEM
        if kind == "shared":
            system += " " + prose(Random(self.seed), self._chars(self.shared_tokens))
        # The number keeps even the shortest prompts apart.
        head = f"{number}. "
        length = self._chars(rng.randint(*_bounds(self.prompt_tokens)))
        prompt = head + prose(rng, length - len(head))
        max_tokens = rng.randint(*_bounds(self.output_tokens))
        return LoadRequest(number, prompt, max_tokens, system, kind, self.choices)

    def users_wanting(self, cells: float) -> int:
        """Counts neither impatient users nor shared text, so the load wants at least that many."""
        prompt, output = fmean(_bounds(self.prompt_tokens)), fmean(_bounds(self.output_tokens))
        patient_share = 1 - WEIGHTS["impatient"] / sum(WEIGHTS.values())
        return math.ceil(cells / (prompt + self.choices * output) / patient_share)

    def cells(self, kind: Kind, number: int) -> float:
        """What a request needs by its end, without the template and the shared text."""
        request = self.request(kind, number)
        return len(request.prompt) / self.chars_per_token + request.choices * request.max_tokens

    def _chars(self, tokens: int) -> int:
        return round(tokens * self.chars_per_token)


@dataclass(frozen=True)
class LoadPlan:
    workload: UserMix
    users: int
    deadline_s: float
    # None for a burst.
    duration_s: int | None = None
    most_requests: int | None = None

    def flags(self) -> list[str]:
        """For locust."""
        flags = [f"--users={self.users}", f"--spawn-rate={self.users}", *self.workload.flags()]
        flags += [f"--deadline={self.deadline_s}", "--exact-length"]
        if self.duration_s is None:
            return [*flags, "--at-once", *_PATIENT_USERS]
        flags.append(f"--run-time={self.duration_s}")
        return [*flags, f"--requests={self.most_requests}"] if self.most_requests else flags


def add_options(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--prompt-tokens", type=_range, metavar="A-B", help="a request's own text")
    add("--output-tokens", type=_range, metavar="A-B", help="its answer")
    add("--shared-tokens", type=positive(int), metavar="N", help="the shared-prefix users' text")
    add("--choices", type=positive(int), metavar="N", help="answers for each request")
    add("--chars-per-token", type=positive(float), metavar="X", help="turns tokens into text")
    add("--seed", type=int, help="source of all prompts")


def _bounds(text: str) -> tuple[int, int]:
    least, dash, most = text.partition("-")
    return int(least), int(most if dash else least)


def _range(text: str) -> str:
    try:
        least, most = _bounds(text)
    except ValueError:
        least = most = 0
    if not 0 < least <= most:
        raise ArgumentTypeError("expected a count or a range, such as 64 or 16-112")
    return text
