"""What the clients ask for. A workload depends on its name, size, scale and seed, and the text."""

from dataclasses import dataclass, replace
from itertools import pairwise, takewhile
from operator import eq
from pathlib import Path
from random import Random
from statistics import fmean
from typing import NamedTuple

from loadtest.prompts import Corpus, LoadRequest, TokenizedText

MAIN = ("unique", "fewshot", "docqa", "single")
# `short` is for a larger model, so it runs only when it is named.
SUMMARIZED = (*MAIN, "short")
# Filed under their own names, so that they never replace the runs that alternated with a peer.
TIGHT = {"tight": "unique", "tight-fewshot": "fewshot", "tight-docqa": "docqa"}
SWEEP = {f"sweep-{2**power}": 2**power for power in range(9)}
# So much of a passage is written out again, to set the model copying.
_CUE_WORDS = 10


class WorkloadShape(NamedTuple):
    clients: int
    requests: int
    own: tuple[int, int]
    output: tuple[int, int]
    prefixes: int = 0
    prefix_tokens: int = 0

    def scaled(self, scale: float) -> "WorkloadShape":
        def times(count: int) -> int:
            return count and max(1, round(count * scale))

        own, output = ((times(low), times(high)) for low, high in (self.own, self.output))
        prefixes = times(self.prefixes), times(self.prefix_tokens)
        return WorkloadShape(times(self.clients), times(self.requests), own, output, *prefixes)


_ANY_SIZE = {
    "single": WorkloadShape(1, 3, (100, 100), (256, 256)),
    "short": WorkloadShape(32, 32, (40, 100), (16, 40)),
    "stall": WorkloadShape(1, 1, (100, 100), (512, 512), prefix_tokens=2000),
    "copy": WorkloadShape(1, 3, (0, 0), (256, 256)),
    "no-copy": WorkloadShape(1, 3, (0, 0), (256, 256)),
} | {name: WorkloadShape(n, max(8, 2 * n), (20, 60), (16, 48)) for name, n in SWEEP.items()}
SHAPES = {
    "cpu": _ANY_SIZE
    | {
        "unique": WorkloadShape(32, 64, (40, 200), (16, 112)),
        "fewshot": WorkloadShape(32, 64, (20, 60), (16, 48), 1, 1000),
        "docqa": WorkloadShape(32, 64, (20, 40), (12, 36), 8, 600),
    },
    "gpu": _ANY_SIZE
    | {
        "unique": WorkloadShape(128, 256, (100, 900), (64, 320)),
        "fewshot": WorkloadShape(128, 384, (20, 60), (64, 192), 1, 2000),
        "docqa": WorkloadShape(128, 192, (20, 60), (32, 96), 24, 2000),
    },
}


@dataclass(frozen=True)
class Workload:
    name: str
    clients: int
    requests: list[LoadRequest]
    warm_up: LoadRequest
    # Sent from outside the closed loop, while the first request streams.
    long_prompt: LoadRequest | None = None
    # The token that the model wants before every prompt, if any.
    bos: tuple[int, ...] = ()

    @property
    def sent(self) -> list[LoadRequest]:
        return [*self.requests, *filter(None, [self.long_prompt])]

    @property
    def longest(self) -> int:
        return max(request.cells for request in self.sent)

    @property
    def tight_pool(self) -> int:
        """A quarter of what the clients want, but room for any one request."""
        return max(self.longest, round(self.clients * fmean(r.cells for r in self.requests) / 4))

    @property
    def distinct_tokens(self) -> int:
        """Prompts and answers, with every shared prefix counted once."""
        prompts = sorted(request.tokens for request in self.sent)
        shared = sum(sum(takewhile(bool, map(eq, a, b))) for a, b in pairwise(prompts))
        return sum(request.cells for request in self.sent) - shared


def build(name: str, corpus: Corpus, size: str, scale: float, seed: int) -> Workload:
    if name in TIGHT:
        return replace(build(TIGHT[name], corpus, size, scale, seed), name=name)
    shape = SHAPES[size][name].scaled(scale)
    if name in SWEEP:
        shape = shape._replace(clients=SWEEP[name], requests=max(SWEEP[name], shape.requests))
    rng, taken = Random(f"{seed}:{name}"), set[int]()
    if name == "copy":
        requests = _copies(corpus, shape, scale)
        taken.update(corpus.first_token(request) for request in requests)
    elif name == "no-copy":
        # The same lengths, so that the two differ only in what can be guessed.
        requests = [
            _request(r.number, corpus.passage(rng, len(r.tokens), taken), r.max_tokens)
            for r in _copies(corpus, shape, scale)
        ]
    else:
        requests = draw_requests(corpus, shape, rng, taken)
    warm_up = _request(0, corpus.passage(rng, 4, taken), max_tokens=4)
    long_prompt = None
    if name == "stall":
        long_prompt = _request(0, corpus.passage(rng, shape.prefix_tokens, taken), max_tokens=1)
    return Workload(name, shape.clients, requests, warm_up, long_prompt, corpus.tokenize("").tokens)


def draw_requests(
    corpus: Corpus, shape: WorkloadShape, rng: Random, taken: set[int]
) -> list[LoadRequest]:
    heads = [corpus.passage(rng, shape.prefix_tokens, taken) for _ in range(shape.prefixes)]
    requests = []
    for number in range(shape.requests):
        own = rng.randint(*shape.own)
        if heads:
            prompt = corpus.extended(rng, heads[number % len(heads)], own)
        else:
            prompt = corpus.passage(rng, own, taken)
        requests.append(_request(number + 1, prompt, rng.randint(*shape.output)))
    rng.shuffle(requests)
    return requests


def _copies(corpus: Corpus, shape: WorkloadShape, scale: float) -> list[LoadRequest]:
    """The passage is fixed, since a small model loses its place in about half of all texts."""
    paragraphs = Path(__file__).with_name("passage.txt").read_text().strip().split("\n\n")
    requests = []
    for first in range(min(shape.requests, len(paragraphs))):
        words = " ".join(paragraphs[first:] + paragraphs[:first]).split()
        words = words[: max(2 * _CUE_WORDS, round(scale * len(words)))]
        passage, cue = " ".join(words), " ".join(words[:_CUE_WORDS])
        prompt = corpus.tokenize(f"{passage}\n\nHere is the same text again:\n\n{cue}")
        request = _request(first + 1, prompt, shape.output[0])
        requests.append(replace(request, temperature=0.0, original=passage.removeprefix(cue)))
    return requests


def _request(number: int, prompt: TokenizedText, max_tokens: int) -> LoadRequest:
    return LoadRequest(number, prompt.text, max_tokens, tokens=prompt.tokens)
