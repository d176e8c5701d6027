"""Real text, cut to exact token counts by the model's own tokenizer."""

import io
import json
from collections.abc import Container, Iterator, Sequence
from contextlib import redirect_stderr
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics
from random import Random

from llama_cpp import Llama

from loadtest.program import CannotRun

_TRIES = 20_000
# Shorter strings in a JSON row are mostly names and labels.
_LEAST_WORDS = 3


@dataclass(frozen=True)
class Text:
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
        # libllama warns that a vocabulary has no training context.
        with redirect_stderr(io.StringIO()):
            self._model = Llama(str(model), vocab_only=True, verbose=False)
        self._tokens = self._model.tokenize(text.encode(errors="ignore"), add_bos=False)
        self._bos = len(self.measured("").tokens)

    def measured(self, text: str) -> Text:
        return Text(text, tuple(self._model.tokenize(text.encode(), special=True)))

    def opening(self, text: Text) -> int:
        return text.tokens[self._bos]

    def passage(self, rng: Random, length: int, taken: set[int]) -> Text:
        """Opens with a token that is not in `taken`, and adds it there."""
        for text in self._drawn(rng, "", max(length, self._bos + 1), taken):
            if (opening := self.opening(text)) not in taken:
                taken.add(opening)
                return text
        raise CannotRun(f"the text has too few different tokens for {len(taken) + 1} openings")

    def extended(self, rng: Random, head: Text, more: int) -> Text:
        for text in self._drawn(rng, head.text, len(head.tokens) + more):
            if text.tokens[: len(head.tokens)] == head.tokens:
                return text
        raise CannotRun("the text has no passage that leaves a shared prefix as it is")

    def _drawn(
        self, rng: Random, head: str, length: int, shunned: Container[int] = ()
    ) -> Iterator[Text]:
        """Text cut out of its context can tokenize differently, so each draw is counted again."""
        more = length - len(self.measured(head).tokens)
        if 2 * more > len(self._tokens):
            raise CannotRun(f"the text has {len(self._tokens):,} tokens and needs {2 * more:,}")
        for _ in range(_TRIES):
            start = rng.randrange(len(self._tokens) - more)
            if self._tokens[start] in shunned:
                continue
            tail = self._model.detokenize(self._tokens[start : start + more])
            if len((text := self.measured(head + tail.decode(errors="ignore"))).tokens) == length:
                yield text
