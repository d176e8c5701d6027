"""Recognises a tokenizer.json by its structure, as one that libllama reproduces."""

from typing import Annotated, Any, Literal

import msgspec

from slotwise.models.convert.source import Source

Step = dict[str, Any]
TokenId = Annotated[int, msgspec.Meta(ge=0)]
Family = Literal["gpt-2", "smollm", "llama-bpe", "sentencepiece"]

LLAMA3_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)

_GPT2_SPLIT: Step = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}
# The normaliser's steps, then the pre-tokenizer's. The names are libllama's, but for the last.
_FAMILIES: dict[Family, list[Step]] = {
    "gpt-2": [_GPT2_SPLIT],
    "smollm": [{"type": "Digits", "individual_digits": True}, _GPT2_SPLIT],
    "llama-bpe": [
        {
            "type": "Split",
            "pattern": {"Regex": LLAMA3_PATTERN},
            "behavior": "Isolated",
            "invert": False,
        },
        _GPT2_SPLIT | {"use_regex": False},
    ],
    "sentencepiece": [
        {"type": "Prepend", "prepend": "▁"},
        {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
    ],
}


class AddedToken(msgspec.Struct):
    id: TokenId
    content: str
    special: bool = False
    lstrip: bool = False
    rstrip: bool = False
    single_word: bool = False


class Bpe(msgspec.Struct):
    vocab: dict[str, TokenId]
    merges: list[str | tuple[str, str]]
    unk_token: str | None = None
    byte_fallback: bool = False
    ignore_merges: bool = False
    continuing_subword_prefix: str | None = None
    end_of_word_suffix: str | None = None


class Tokenizer(msgspec.Struct):
    model: Bpe
    added_tokens: list[AddedToken] = []
    normalizer: Step | None = None
    pre_tokenizer: Step | None = None
    post_processor: Step | None = None

    def adds_token_at(self, position: Literal[0, -1]) -> bool:
        """Whether encoding puts a special token before the text (0) or after it (-1)."""
        return any(
            "SpecialToken" in step["single"][position]
            for step in _steps(self.post_processor)
            if step.get("single")
        )


def recognise(source: Source, tokenizer: Tokenizer) -> Family:
    bpe = tokenizer.model
    steps = _steps(tokenizer.normalizer) + _steps(tokenizer.pre_tokenizer)
    family = next((name for name, known in _FAMILIES.items() if steps == known), None)
    if (
        family is None
        or bpe.continuing_subword_prefix
        or bpe.end_of_word_suffix
        or (bpe.ignore_merges and family != "llama-bpe")
        or (family == "sentencepiece" and not bpe.byte_fallback)
    ):
        found = ", ".join(str(step.get("type")) for step in steps) or "no steps"
        raise source.unsupported(
            f"its tokenizer ({found}) does not split text as SmolLM, Llama 3, Llama 2 or GPT-2 do"
        )
    for token in tokenizer.added_tokens:
        if token.lstrip or token.rstrip or token.single_word:
            raise source.unsupported(
                f"its tokenizer's {token.content} sets lstrip, rstrip or single_word"
            )
    return family


def _steps(step: Step | None) -> list[Step]:
    if not step:
        return []
    if step.get("type") == "Sequence":
        inner = step.get("normalizers") or step.get("pretokenizers") or step.get("processors")
        return [flat for nested in inner or [] for flat in _steps(nested)]
    # Offsets do not change ids, and older files leave use_regex out.
    defaults = {"use_regex": True} if step.get("type") == "ByteLevel" else {}
    return [defaults | {key: value for key, value in step.items() if key != "trim_offsets"}]
