"""Text to tokens and back. libllama catches nothing here, so all input is checked first."""

import ctypes
import time
from array import array
from collections.abc import Iterator, Sequence

import llama_cpp

from slotwise.engine.backend import TooManyTokens
from slotwise.llama.chunks import Chunker
from slotwise.llama.specials import HIDDEN, SPECIAL, Special, Specials
from slotwise.llama.weights import metadata
from slotwise_protocol.errors import ErrorCode, SlotwiseError
from slotwise_protocol.request import MAX_PROMPT_BYTES

ENCODE_LIMIT_S = 5.0
# Text up to this length is cheap enough to count exactly, even if it will be refused.
ALWAYS_COUNTED_CHARACTERS = 1 << 16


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

        bos, eos = llama_cpp.llama_vocab_bos(vocab), llama_cpp.llama_vocab_eos(vocab)
        self.bos: int | None = bos if bos in tokens else None
        self.bos_token = self.shown(bos).decode(errors="replace") if bos in tokens else None
        self.eos_token = self.shown(eos).decode(errors="replace") if eos in tokens else None
        self._adds_bos = llama_cpp.llama_vocab_get_add_bos(vocab)

        self._chunker = Chunker(metadata(model, "tokenizer.ggml.pre"))
        self._missing_bytes: frozenset[int] = frozenset()
        # Whether a space is put before each stretch of plain text, or only before the first.
        self._spaces_all = self._spaces_first = False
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
        added = " " if self._spaces_all or self._spaces_first else ""
        return text.decode(errors="replace").removeprefix(added)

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
