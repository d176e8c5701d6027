"""What transformers' tokenizers do to a text before they split it, and libllama's leave out."""

import re
import unicodedata

import llama_cpp

from slotwise.llama.weights import metadata

# WordPiece gives up on a word of over 100 characters, such as an encoded image.
_LONG_WORD = re.compile(r"(?<![A-Za-z0-9])[A-Za-z0-9]{101,}")
_UNSPELLABLE = "\N{LINEAR B SYLLABLE B008 A}"
# BERT drops these control characters, where libllama sees white space.
_PAGE_BREAKS = re.compile(r"[\v\f\x85]")
_NOT_ASCII = re.compile(r"[^\x00-\x7f]+")


class Normalizer:
    def __init__(self, model: llama_cpp.llama_model_p) -> None:
        def setting(key: str) -> str:
            return metadata(model, f"tokenizer.ggml.{key}")

        self._is_word_piece = setting("model") == "bert"
        strips = setting("normalizer.strip_accents") or setting("normalizer.lowercase")
        self._strips_accents = self._is_word_piece and strips != "false"
        self._composes = setting("normalizer.nfc") == "true"
        # libllama's SentencePiece puts a space before every stretch of text, or before none.
        adds_none = setting("model") == "llama" and setting("add_space_prefix") == "false"
        self._space_scheme = setting("metaspace.prepend_scheme") if adds_none else ""

    @property
    def adds_space(self) -> bool:
        return self._space_scheme in ("first", "always")

    def normalize(self, text: str, first: bool) -> str:
        """`text` is a stretch between special tokens, and `first` says that none came before it."""
        if self._composes:
            text = unicodedata.normalize("NFC", text)
        if self._strips_accents and not text.isascii():
            text = _NOT_ASCII.sub(_without_accents, text)
        if self._is_word_piece:
            text = _LONG_WORD.sub(_UNSPELLABLE, _PAGE_BREAKS.sub("", text))
        if self._space_scheme == "always" or (self._space_scheme == "first" and first):
            text = " " + text.removeprefix(" ")
        return text


def _without_accents(match: re.Match[str]) -> str:
    parts = unicodedata.normalize("NFD", match[0])
    return "".join(part for part in parts if unicodedata.category(part) != "Mn")
