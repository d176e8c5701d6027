"""What each kind of user asks for. A request depends on the seed, its kind and its number."""

import math
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable
from dataclasses import asdict, dataclass, fields
from random import Random
from statistics import fmean
from typing import Any, Literal, Self

from loadtest.prose import prose

Kind = Literal["streaming", "plain", "shared", "impatient"]

# Out of every ten users.
WEIGHTS: dict[Kind, int] = {"streaming": 4, "plain": 2, "shared": 3, "impatient": 1}
_SYSTEM = "Continue the text."


@dataclass(frozen=True)
class Job:
    number: int
    kind: Kind
    system: str
    prompt: str
    max_tokens: int
    choices: int = 1
    streamed: bool = True

    def body(self, model: str) -> dict[str, object]:
        body: dict[str, object] = {
            "model": model,
            "messages": [
                {"role": "system", "content": self.system},
                {"role": "user", "content": self.prompt},
            ],
            "max_tokens": self.max_tokens,
            "ignore_eos": True,
            "n": self.choices,
            "seed": self.number,
            "stream": self.streamed,
        }
        return body | {"stream_options": {"include_usage": True}} if self.streamed else body


@dataclass(frozen=True)
class Workload:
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

    def job(self, kind: Kind, number: int) -> Job:
        rng = Random(f"{self.seed}:{number}")
        system = _SYSTEM
        if kind == "shared":
            system += " " + prose(Random(self.seed), self._chars(self.shared_tokens))
        # The number keeps even the shortest prompts apart.
        head = f"{number}. "
        length = self._chars(rng.randint(*_bounds(self.prompt_tokens)))
        prompt = head + prose(rng, length - len(head))
        max_tokens = rng.randint(*_bounds(self.output_tokens))
        return Job(number, kind, system, prompt, max_tokens, self.choices, kind != "plain")

    def users_wanting(self, cells: float) -> int:
        """Counts neither impatient users nor shared text, so the load wants at least that many."""
        prompt, output = fmean(_bounds(self.prompt_tokens)), fmean(_bounds(self.output_tokens))
        patient_share = 1 - WEIGHTS["impatient"] / sum(WEIGHTS.values())
        return math.ceil(cells / (prompt + self.choices * output) / patient_share)

    def cells(self, kind: Kind, number: int) -> float:
        """What a request needs by its end, without the template and the shared text."""
        job = self.job(kind, number)
        return len(job.prompt) / self.chars_per_token + job.choices * job.max_tokens

    def _chars(self, tokens: int) -> int:
        return round(tokens * self.chars_per_token)


def add_options(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--prompt-tokens", type=_range, metavar="A-B", help="a request's own text")
    add("--output-tokens", type=_range, metavar="A-B", help="its answer")
    add("--shared-tokens", type=positive(int), metavar="N", help="the shared-prefix users' text")
    add("--choices", type=positive(int), metavar="N", help="answers for each request")
    add("--chars-per-token", type=positive(float), metavar="X", help="turns tokens into text")
    add("--seed", type=int, help="source of all prompts")


def positive(kind: Callable[[str], float]) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not 0 < (value := kind(text)) < math.inf:
            raise ArgumentTypeError("expected a number above 0")
        return value

    return number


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
