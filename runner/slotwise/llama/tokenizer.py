"""Text to tokens and back. libllama catches nothing here, so all input is checked first."""

import ctypes
import re
import string
import time
from array import array
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from os.path import commonprefix
from typing import NamedTuple

import llama_cpp

from slotwise.engine.backend import TooManyTokens
from slotwise.llama.normalizer import Normalizer
from slotwise.llama.weights import metadata
from slotwise_protocol.errors import ErrorCode, SlotwiseError
from slotwise_protocol.request import MAX_PROMPT_BYTES

HIDDEN = llama_cpp.LLAMA_TOKEN_ATTR_CONTROL | llama_cpp.LLAMA_TOKEN_ATTR_UNKNOWN
SPECIAL = HIDDEN | llama_cpp.LLAMA_TOKEN_ATTR_USER_DEFINED
# libllama's own, for a file that names none.
_USUAL_UNKNOWN = {llama_cpp.LLAMA_VOCAB_TYPE_WPM: 100, llama_cpp.LLAMA_VOCAB_TYPE_UGM: 2}

# Lone surrogates: no prompt holds one, and encoding to UTF-8 drops them.
_TYPED = "\ud800"
_BREAK = "\ud801"
# libllama demotes gpt-oss's <|start|> and <|end|> to user-defined, yet they frame its turns.
_FRAMING = re.compile(r"<\|\w+\|>")
# std::regex recurses for each character of a match: this many take about 100 MiB of stack.
CHUNK_CHARACTERS = 1 << 18
# Under a second's work. Shorter runs in a chunk add up by their squares.
MAX_SLOW_RUN = 4096

# Where a chunk may end, best first. A cut before a word's space changes no token.
_SEAMS = [re.compile(f"(?s).*{seam}") for seam in (r"\w(?= \w)", r"\S\n(?=\w)", r"\w(?=\W)")]
ENCODE_LIMIT_S = 5.0
# Text up to this length is cheap enough to count exactly, even if it will be refused.
ALWAYS_COUNTED_CHARACTERS = 1 << 16


class Special(NamedTuple):
    token: int
    attributes: int


class Specials:
    """Cuts text at special tokens, and keeps the control tokens that a user typed as text.

    libllama does the first in time quadratic in their number, and cannot do the second.
    """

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


class Chunker:
    """Cuts plain text into chunks that libllama tokenizes in bounded stack, memory and time."""

    def __init__(self, splitter: str) -> None:
        # These splitters take time quadratic in the length of one kind of run.
        self._slow_runs = None
        if splitter in ("deepseek-llm", "jais-2"):
            self._slow_runs = re.compile(r"\s{64,}")
        elif splitter in ("superbpe", "tekken-num3"):
            numerals = "".join(filter(str.isnumeric, map(chr, range(0x20000))))
            self._slow_runs = re.compile(f"[{numerals}]{{64,}}")

    def split(self, text: str) -> Iterator[str]:
        start = 0
        while start < len(text):
            end = _seam(text, start + CHUNK_CHARACTERS)
            chunk, start = text[start:end], end
            runs = self._slow_runs.findall(chunk) if self._slow_runs else []
            if sum(len(run) ** 2 for run in runs) > MAX_SLOW_RUN**2:
                raise SlotwiseError.refusal(
                    "prompt",
                    "this model's tokenizer is too slow for its long runs of "
                    f"{runs[0][0]!r} and the like: the longest has {max(map(len, runs)):,}",
                )
            yield chunk


def _seam(text: str, end: int) -> int:
    if end >= len(text):
        return end
    matches = (seam.match(text, end - CHUNK_CHARACTERS // 2, end) for seam in _SEAMS)
    return next((match.end() for match in matches if match), end)


class LlamaTokenizer:
    """Never changes once built, so threads may share it. The model must outlive it.

    `encode` needs a large stack: see CHUNK_CHARACTERS.
    """

    def __init__(self, model: llama_cpp.llama_model_p) -> None:
        vocab = llama_cpp.llama_model_get_vocab(model)
        if vocab is None or llama_cpp.llama_vocab_type(vocab) == llama_cpp.LLAMA_VOCAB_TYPE_NONE:
            raise SlotwiseError(ErrorCode.BAD_MODEL, "this model has no tokenizer")
        self._vocab = vocab
        self.size: int = llama_cpp.llama_vocab_n_tokens(vocab)
        tokens = range(self.size)
        self.end_tokens = frozenset(t for t in tokens if llama_cpp.llama_vocab_is_eog(vocab, t))
        count = ctypes.pointer(ctypes.c_int32())
        listed = llama_cpp.llama_vocab_get_suppress_tokens(vocab, count)
        self.suppressed: tuple[int, ...] = tuple(listed[: count[0]]) if listed else ()
        self._read_pieces()
        # Byte-level vocabularies spell any text, and may give this role to their end token.
        named = metadata(model, "tokenizer.ggml.unknown_token_id")
        usual = _USUAL_UNKNOWN.get(llama_cpp.llama_vocab_type(vocab))
        self.unknown = None if usual is None else int(named or usual)

        bos, eos = llama_cpp.llama_vocab_bos(vocab), llama_cpp.llama_vocab_eos(vocab)
        self.bos: int | None = bos if bos in tokens else None
        self.bos_token = self.shown(bos).decode(errors="replace") if bos in tokens else None
        self.eos_token = self.shown(eos).decode(errors="replace") if eos in tokens else None
        self._adds_bos = llama_cpp.llama_vocab_get_add_bos(vocab)

        self._chunker = Chunker(metadata(model, "tokenizer.ggml.pre"))
        self._missing_bytes: frozenset[int] = frozenset()
        # Whether a space is put before each stretch of plain text, or only before the first.
        self._spaces_all = self._spaces_first = False
        self._normalizer = Normalizer(model)
        if llama_cpp.llama_vocab_type(vocab) == llama_cpp.LLAMA_VOCAB_TYPE_SPM:
            self._find_missing_bytes()
            self._spaces_all = metadata(model, "tokenizer.ggml.add_space_prefix") != "false"
        elif eos in self._controls:
            scheme = metadata(model, "tokenizer.ggml.metaspace.prepend_scheme")
            self._spaces_first = scheme == "first"

    def piece(self, token: int) -> bytes:
        """It makes no native call, so the step thread keeps the GIL."""
        return self._pieces[self._offsets[token] : self._offsets[token + 1]]

    def shown(self, token: int) -> bytes:
        return self.piece(token) or self._controls.get(token, b"")

    def escape(self, text: str) -> str:
        return self._specials.escape(text)

    def encode(self, text: str, add_bos: bool = False, limit: int | None = None) -> list[int]:
        deadline = time.thread_time() + ENCODE_LIMIT_S
        limit = limit if len(text) > ALWAYS_COUNTED_CHARACTERS else None
        if limit is not None and len(text) // self._longest > limit:
            raise TooManyTokens(len(text) // self._longest)
        ids: list[int] = []
        for part in self._parts(text):
            if limit is not None and len(ids) > limit:
                raise TooManyTokens(len(ids))
            if time.thread_time() > deadline:
                cause = f"it takes over {ENCODE_LIMIT_S:g} s to tokenize; send less text"
                raise SlotwiseError.refusal("prompt", cause)
            ids += [part] if isinstance(part, int) else self._encode_plain(part, first=not ids)
        if add_bos and self._adds_bos and self.bos is not None and ids[:1] != [self.bos]:
            ids.insert(0, self.bos)
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        """Shows control tokens."""
        self.check(ids, "ids")
        text = bytearray()
        for token in ids:
            text += self.shown(token)
            if len(text) > MAX_PROMPT_BYTES:
                raise SlotwiseError.refusal(
                    "ids", f"they spell more than {MAX_PROMPT_BYTES:,} bytes"
                )
        spaced = self._spaces_all or self._spaces_first or self._normalizer.adds_space
        return text.decode(errors="replace").removeprefix(" " if spaced else "")

    def check(self, ids: Sequence[int], field: str) -> None:
        for token in (min(ids), max(ids)) if ids else ():
            if not 0 <= token < self.size:
                cause = f"token {token} is outside the vocabulary, which is 0 to {self.size - 1}"
                raise SlotwiseError.refusal(field, cause)

    def _parts(self, text: str) -> Iterator[str | int]:
        for part in self._specials.split(text):
            if isinstance(part, int):
                yield part
                continue
            for index, chunk in enumerate(self._chunker.split(part)):
                # libllama will put this space back.
                yield chunk.removeprefix(" ") if index and self._spaces_all else chunk

    def _encode_plain(self, text: str, first: bool) -> list[int]:
        text = self._normalizer.normalize(text, first)
        data = text.encode(errors="ignore")
        if self._missing_bytes:
            self._check_spelling(data.decode())
        if self._spaces_first and not first and data.decode() == text:
            # Behind a control token, libllama knows that this is not the start.
            return self._tokenize(f"{self.eos_token}{text}".encode(), read_controls=True)[1:]
        return self._tokenize(data, read_controls=False)

    def _tokenize(self, data: bytes, read_controls: bool) -> list[int]:
        room = len(data) + 1
        while True:
            ids = (llama_cpp.llama_token * room)()
            count = llama_cpp.llama_tokenize(
                self._vocab, data, len(data), ids, room, False, read_controls
            )
            if count >= 0:
                return ids[:count]
            room = -count

    def _read_pieces(self) -> None:
        """All pieces go in one string: 2 MB for 150,000 tokens, where a list would take 8."""
        pieces = bytearray()
        self._offsets = array("I", [0])
        self._controls: dict[int, bytes] = {}
        self._longest = 1
        specials = {}
        buffer = ctypes.create_string_buffer(16)
        read = llama_cpp.llama_token_to_piece
        for token in range(self.size):
            while (size := read(self._vocab, token, buffer, len(buffer), 0, True)) < 0:
                buffer = ctypes.create_string_buffer(-size)
            piece = buffer.raw[:size]
            attributes = llama_cpp.llama_vocab_get_attr(self._vocab, token)
            if attributes & SPECIAL and (text := piece.decode(errors="surrogateescape")):
                specials[text] = Special(token, attributes)
            if attributes & HIDDEN:
                self._controls[token] = piece
            else:
                pieces += piece
            self._offsets.append(len(pieces))
            self._longest = max(self._longest, size)
        self._pieces = bytes(pieces)
        self._specials = Specials(specials)

    def _find_missing_bytes(self) -> None:
        """SentencePiece spells a character that is no token in bytes, and aborts without one."""
        texts = (llama_cpp.llama_vocab_get_text(self._vocab, t) for t in range(self.size))
        self._short_texts = {text for text in texts if len(text) <= len("<0x00>")}
        self._missing_bytes = frozenset(
            byte
            for byte in range(256)
            if self._short_texts.isdisjoint((b"<0x%02X>" % byte, bytes([byte])))
        )

    def _check_spelling(self, text: str) -> None:
        for character in sorted(set(f" {text}" if self._spaces_all else text)):
            data = character.replace(" ", "▁").encode()
            if data not in self._short_texts and not self._missing_bytes.isdisjoint(data):
                cause = f"this model's vocabulary cannot spell U+{ord(character):04X}"
                raise SlotwiseError.refusal("prompt", cause)
