"""Cuts text at special tokens, and keeps the control tokens that a user typed as text.

libllama does the first in time quadratic in their number, and cannot do the second.
"""

import re
import string
from collections.abc import Iterable, Iterator
from itertools import groupby
from os.path import commonprefix
from typing import NamedTuple

import llama_cpp

HIDDEN = llama_cpp.LLAMA_TOKEN_ATTR_CONTROL | llama_cpp.LLAMA_TOKEN_ATTR_UNKNOWN
SPECIAL = HIDDEN | llama_cpp.LLAMA_TOKEN_ATTR_USER_DEFINED

# Lone surrogates: no prompt holds one, and encoding to UTF-8 drops them.
_TYPED = "\ud800"
_BREAK = "\ud801"
# libllama demotes gpt-oss's <|start|> and <|end|> to user-defined, yet they frame its turns.
_FRAMING = re.compile(r"<\|\w+\|>")


class Special(NamedTuple):
    token: int
    attributes: int


class Specials:
    def __init__(self, by_text: dict[str, Special]) -> None:
        self._by_text = by_text
        controls = [
            text
            for text, special in by_text.items()
            if special.attributes & HIDDEN or _FRAMING.fullmatch(text)
        ]
        self._controls = re.compile(_any_of(controls))
        self._cuts = re.compile(f"({_any_of([*by_text, _BREAK])})(?!{_TYPED})")

    def escape(self, text: str) -> str:
        return self._controls.sub(self._escaped, text)

    def split(self, text: str) -> Iterator[str | int]:
        """Yields special tokens, and the stretches of plain text between them."""
        start, before = 0, 0
        for match in self._cuts.finditer(text):
            special = self._by_text.get(match[0])
            after = special.attributes if special else 0
            if plain := _stripped(text[start : match.start()], before, after):
                yield plain
            if special:
                yield special.token
            start, before = match.end(), after
        if plain := _stripped(text[start:], before, 0):
            yield plain

    def _escaped(self, match: re.Match[str]) -> str:
        text = match[0]
        if self._by_text[text].attributes & HIDDEN:
            return _TYPED.join(text) + _TYPED
        # libllama finds a user-defined token in any text, so it must never see this one whole.
        return text[0] + _BREAK + text[1:]


def _stripped(text: str, before: int, after: int) -> str:
    """Some tokens swallow the white space beside them."""
    if before & llama_cpp.LLAMA_TOKEN_ATTR_RSTRIP:
        text = text.lstrip(string.whitespace)
    if after & llama_cpp.LLAMA_TOKEN_ATTR_LSTRIP:
        text = text.rstrip(string.whitespace)
    return text


def _any_of(words: Iterable[str]) -> str:
    """A pattern for the longest of the words. It is a trie, as there may be thousands."""
    branches = []
    for _, group in groupby(sorted(words, reverse=True), key=lambda word: word[:1]):
        alike = list(group)
        stem = commonprefix(alike)  # noqa: RUF071 (these are no paths)
        endings = _any_of(word[len(stem) :] for word in alike) if len(alike) > 1 else ""
        branches.append(re.escape(stem) + endings)
    return f"(?:{'|'.join(branches)})" if branches else "(?!)"
