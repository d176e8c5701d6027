"""The labels of a `OneOf` constraint as tokens. They are made at intake, and requests share them.

A label has up to two spellings, both the tokenizer's own: as it is, and with a space in front, as
it would follow "Answer:". Spellings are sorted, so those with one prefix are a slice: a trie.
"""

from array import array
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from slotwise.engine.backend import Indexes, Tokenizer
from slotwise.engine.core.sequence import TokenArray

# Follows each spelling, and stands for any token that ends the answer.
END = -1


class Labels:
    def __init__(self, tokenizer: Tokenizer, texts: Iterable[str]) -> None:
        self.tokenizer = tokenizer
        self.texts = tuple(dict.fromkeys(texts))
        spellings = sorted(_spellings(tokenizer, self.texts).items())
        self._tokens = array("i", [token for ids, _ in spellings for token in (*ids, END)])
        self.tokens = np.frombuffer(self._tokens, np.int32)
        # For each spelling: its label, its length without the END, and its place in `tokens`.
        self.label_of = np.array([label for _, label in spellings], np.int32)
        self.lengths = np.array([len(ids) for ids, _ in spellings], np.int32)
        self.starts = (self.lengths + 1).cumsum() - self.lengths - 1

        self._end_tokens = np.array(sorted(tokenizer.end_tokens), np.intp)
        one_line = not any("\n" in text for text in self.texts)
        self._line_ends = _line_ends(tokenizer) if one_line else self._end_tokens
        firsts = self.tokens[self.starts]
        self.first_tokens = frozenset(firsts[firsts != END].tolist())
        if END in firsts:
            self.first_tokens |= tokenizer.end_tokens

    def spelling(self, index: int) -> TokenArray:
        start = self.starts[index]
        return self._tokens[start : start + self.lengths[index]]

    def under(self, prefix: TokenArray) -> slice:
        """The spellings that begin with `prefix`."""
        indexes, beyond = range(len(self.starts)), prefix + array("i", [self.tokenizer.size])
        start = bisect_left(indexes, prefix, key=self.spelling)
        return slice(start, bisect_left(indexes, beyond, start, key=self.spelling))

    def in_mask(self, mask: bytes, allowed: bool) -> bytes:
        """A grammar's mask, with the labels' first tokens allowed or forbidden."""
        bits = np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little")
        bits[list(self.first_tokens)] = allowed
        return np.packbits(bits, bitorder="little").tobytes()

    def endings(self, prompt: Sequence[int]) -> Indexes:
        """The tokens that END stands for. Where no turn has ended yet, a line break is one too."""
        # The first token may be a BOS that is also an end token.
        has_turns = not self.tokenizer.end_tokens.isdisjoint(prompt[1:])
        return self._end_tokens if has_turns else self._line_ends

    def biases(self, logit_bias: dict[int, float]) -> NDArray[np.float32]:
        """For each label, the sum of the biases of the distinct tokens in its spellings."""
        biases = np.zeros(len(self.texts), np.float32)
        if logit_bias:
            places = np.flatnonzero(np.isin(self.tokens, list(logit_bias)))
            labels = self.label_of[self.starts.searchsorted(places, "right") - 1]
            for label, token in {*zip(labels.tolist(), self.tokens[places].tolist(), strict=True)}:
                biases[label] += logit_bias[token]
        return biases


def _spellings(tokenizer: Tokenizer, texts: Sequence[str]) -> dict[tuple[int, ...], int]:
    """Each spelling, with the index of its label."""
    # SentencePiece puts a space in front of a text, so there a label is read after a line break.
    adds_space = tokenizer.shown(tokenizer.encode("a")[0]).startswith(b" ")
    lead = "\n" if adds_space else ""
    skipped = tokenizer.encode(lead)

    def encode(text: str) -> tuple[int, ...]:
        ids = tokenizer.encode(tokenizer.escape(lead + text))
        if ids[: len(skipped)] != skipped:
            return tuple(tokenizer.encode(tokenizer.escape(text)))
        return tuple(ids[len(skipped) :])

    spellings: dict[tuple[int, ...], int] = {}
    for space in "", " ":
        for label, text in enumerate(texts):
            if not space or text[:1].strip():
                spellings.setdefault(encode(space + text), label)
    return spellings


@lru_cache(1)
def _line_ends(tokenizer: Tokenizer) -> Indexes:
    breaks = (t for t in range(tokenizer.size) if tokenizer.piece(t).startswith((b"\n", b"\r")))
    return np.array(sorted(tokenizer.end_tokens.union(breaks)), np.intp)
