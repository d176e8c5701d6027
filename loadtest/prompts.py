"""Requests, and their text.

A load test may meet a server whose tokenizer it lacks, so it cuts generated prose by characters.
A race has the model's file, and cuts real text to exact token counts.
"""

import io
import json
from collections.abc import Container, Iterator, Sequence
from contextlib import redirect_stderr
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics
from random import Random
from typing import Literal

from loadtest.command import CannotRun

_WHO = (
    "the harbour master|a retired teacher|our night nurse|the new baker|an old surveyor|"
    "the ferry crew|a visiting chemist|the town clerk|her younger brother|the head gardener|"
    "a careful driver|the school choir|one of the farmers|the museum guide|a local printer"
)
_DID = (
    "repaired|measured|painted|inspected|described|borrowed|sold|photographed|cleaned|"
    "asked about|wrote about|paid for|looked after|argued over|carried away"
)
_WHAT = (
    "the wooden bridge|a box of letters|the water pump|two copper kettles|the station clock|"
    "a map of the coast|the winter stores|an empty cottage|the signal lamp|a row of beehives|"
    "the broken gate|three sacks of flour|a small blue boat|the library roof|some rare seeds"
)
_WHEN = (
    "before sunrise|after the storm|last spring|on market day|during the long frost|"
    "at low tide|late on Friday|in the first week of June|while the road was closed|years ago"
)
_WHY = (
    "because nobody else would|although the price had doubled|so that the work could go on|"
    "but the council was not told|and the neighbours came to watch|as the rules require|"
    "since more rain was expected|which took most of the day|and then went home for supper"
)
_PHRASES = [phrases.split("|") for phrases in (_WHO, _DID, _WHAT, _WHEN, _WHY)]
_FORMS = ("{0} {1} {2} {3}.", "{3}, {0} {1} {2}, {4}.", "{0} {1} {2}, {4}.", "who {1} {2} {3}?")
_TRIES = 20_000
# Shorter strings in a JSON row are mostly names and labels.
_LEAST_WORDS = 3

Kind = Literal["streaming", "plain", "shared", "impatient"]


@dataclass(frozen=True)
class LoadRequest:
    # Also its seed.
    number: int
    prompt: str
    max_tokens: int
    # With this it is a chat, sampled on the server's defaults. Without, a raw completion.
    system: str | None = None
    kind: Kind = "streaming"
    choices: int = 1
    temperature: float = 0.8
    # The prompt as the server must count it, where that is known.
    tokens: tuple[int, ...] = ()
    # What the answer must follow, if it is a copy.
    original: str = ""

    @property
    def streamed(self) -> bool:
        return self.kind != "plain"

    @property
    def cells(self) -> int:
        """What it holds in a KV cache by its end, if `tokens` is known."""
        return len(self.tokens) + self.max_tokens


def prose(rng: Random, length: int) -> str:
    """Exactly `length` characters."""
    text = ""
    while len(text) < length:
        sentence = rng.choice(_FORMS).format(*map(rng.choice, _PHRASES))
        text += f"{sentence[0].upper()}{sentence[1:]} "
    return text[:length]


@dataclass(frozen=True)
class TokenizedText:
    text: str
    # As a server counts them, with a BOS if the model wants one.
    tokens: tuple[int, ...]


def read_text(paths: Sequence[Path]) -> str:
    """With no files, the prose of Python's language reference."""
    if not paths:
        paragraphs = (p.split() for _, topic in sorted(topics.items()) for p in topic.split("\n\n"))
        prose = (p for p in paragraphs if len(p) > 20 and sum(map(str.isalpha, p)) > 0.7 * len(p))
        return "\n\n".join(dict.fromkeys(map(" ".join, prose)))
    parts: list[str] = []
    for path in paths:
        try:
            text = path.read_text(encoding="utf-8")
            if path.suffix == ".jsonl":
                rows = [json.loads(line) for line in text.split("\n") if line.strip()]
                text = "\n\n".join("\n".join(_sentences(row)) for row in rows)
        except ValueError as error:
            raise CannotRun(f"cannot read {path}: {error}") from None
        parts.append(text)
    return "\n\n".join(parts)


def _sentences(value: object) -> Iterator[str]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _sentences(item)
    elif isinstance(value, str) and len(value.split()) >= _LEAST_WORDS:
        yield value


class Corpus:
    def __init__(self, model: Path, text: str) -> None:
        # Here, so that a load test never loads libllama.
        from llama_cpp import Llama

        # Or a portable build would look for ggml's back ends in the working directory.
        import slotwise.llama.native  # noqa: F401

        # libllama warns that a vocabulary has no training context.
        with redirect_stderr(io.StringIO()):
            self._model = Llama(str(model), vocab_only=True, verbose=False)
        self._tokens = self._model.tokenize(text.encode(errors="ignore"), add_bos=False)
        self._bos = len(self.tokenize("").tokens)

    def tokenize(self, text: str) -> TokenizedText:
        return TokenizedText(text, tuple(self._model.tokenize(text.encode(), special=True)))

    def first_token(self, text: TokenizedText | LoadRequest) -> int:
        return text.tokens[self._bos]

    def passage(self, rng: Random, length: int, taken: set[int]) -> TokenizedText:
        """Opens with a token that is not in `taken`, and adds it there."""
        for text in self._draws(rng, "", max(length, self._bos + 1), taken):
            if (first := self.first_token(text)) not in taken:
                taken.add(first)
                return text
        raise CannotRun(f"the text has too few different tokens for {len(taken) + 1} openings")

    def extended(self, rng: Random, head: TokenizedText, more: int) -> TokenizedText:
        for text in self._draws(rng, head.text, len(head.tokens) + more):
            if text.tokens[: len(head.tokens)] == head.tokens:
                return text
        raise CannotRun("the text has no passage that leaves a shared prefix as it is")

    def _draws(
        self, rng: Random, head: str, length: int, excluded: Container[int] = ()
    ) -> Iterator[TokenizedText]:
        """Text cut out of its context can tokenize differently, so each draw is counted again."""
        more = length - len(self.tokenize(head).tokens)
        if 2 * more > len(self._tokens):
            raise CannotRun(f"the text has {len(self._tokens):,} tokens and needs {2 * more:,}")
        for _ in range(_TRIES):
            start = rng.randrange(len(self._tokens) - more)
            if self._tokens[start] in excluded:
                continue
            tail = self._model.detokenize(self._tokens[start : start + more])
            if len((text := self.tokenize(head + tail.decode(errors="ignore"))).tokens) == length:
                yield text
