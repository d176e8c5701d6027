"""The vocabulary, the special tokens and the chat template, as GGUF metadata.

A tokenizer.json is recognised by its structure, as one of those that libllama reproduces.
"""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

import msgspec
from gguf import GGUFWriter, TokenType

from slotwise.models.convert.config import LlamaConfig
from slotwise.models.convert.source import Source

Step = dict[str, Any]
TokenId = Annotated[int, msgspec.Meta(ge=0)]
Family = Literal["gpt-2", "smollm", "llama-bpe", "sentencepiece"]

LLAMA3_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)

_GPT2_SPLIT: Step = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}
# The normaliser's steps, then the pre-tokenizer's. All but the last have libllama's names.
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
# libllama has no list of end ids, but ends generation on the token under each of these keys.
_END_KEYS = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
_BYTE_TOKENS = frozenset(f"<0x{byte:02X}>" for byte in range(256))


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


class TokenizerJson(msgspec.Struct):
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


def _recognise(source: Source, tokenizer: TokenizerJson) -> Family:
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


class _NamedToken(msgspec.Struct):
    content: str


class _TokenizerConfig(msgspec.Struct):
    bos_token: str | _NamedToken | None = None
    eos_token: str | _NamedToken | None = None
    add_bos_token: bool | None = None
    add_eos_token: bool | None = None
    chat_template: str | list[dict[str, str]] | None = None


class _GenerationConfig(msgspec.Struct):
    eos_token_id: int | list[int] | None = None


@dataclass(frozen=True)
class Vocab:
    family: Family
    tokens: list[str]
    types: list[TokenType]
    merges: list[str]
    bos_id: int
    end_ids: list[int]
    add_bos: bool
    add_eos: bool
    chat_template: str | list[dict[str, str]] | None

    def add_metadata(self, writer: GGUFWriter) -> None:
        writer.add_token_list(self.tokens)
        writer.add_token_types(self.types)
        if self.family == "sentencepiece":
            writer.add_tokenizer_model("llama")
            writer.add_token_scores(self._scores())
            if TokenType.UNKNOWN in self.types:
                writer.add_unk_token_id(self.types.index(TokenType.UNKNOWN))
        else:
            writer.add_tokenizer_model("gpt2")
            writer.add_tokenizer_pre(self.family)
            writer.add_token_merges(self.merges)
        writer.add_bos_token_id(self.bos_id)
        for key, token_id in zip(_END_KEYS, self.end_ids, strict=False):
            writer.add_uint32(f"tokenizer.ggml.{key}_token_id", token_id)
        writer.add_add_bos_token(self.add_bos)
        writer.add_add_eos_token(self.add_eos)
        if self.chat_template:
            writer.add_chat_template(self.chat_template)

    def _scores(self) -> list[float]:
        """SentencePiece joins the pair that makes the best-scoring token: the earliest merge."""
        ranks: dict[str, int] = {}
        for rank, merge in enumerate(self.merges):
            ranks.setdefault(merge.replace(" ", ""), rank)
        return [-float(ranks.get(token, len(self.merges))) for token in self.tokens]


def read_vocab(source: Source, config: LlamaConfig) -> Vocab:
    tokenizer = source.read("tokenizer.json", TokenizerJson)
    family = _recognise(source, tokenizer)
    tokens, types = _token_table(source, tokenizer, family, config.vocab_size)
    settings = source.read("tokenizer_config.json", _TokenizerConfig, optional=True)
    generation = source.read("generation_config.json", _GenerationConfig, optional=True)
    if source.has("chat_template.jinja"):
        template = (source.folder / "chat_template.jinja").read_text("utf-8", errors="replace")
        settings.chat_template = template

    end_ids = _ids(tokens, settings.eos_token, generation.eos_token_id, config.eos_token_id)
    if not 1 <= len(end_ids) <= len(_END_KEYS):
        raise source.unsupported(
            f"it names {len(end_ids)} end-of-generation tokens, and a GGUF holds 1 to "
            f"{len(_END_KEYS)}"
        )
    bos_ids = _ids(tokens, settings.bos_token, config.bos_token_id)
    add_bos, add_eos = settings.add_bos_token, settings.add_eos_token
    return Vocab(
        family=family,
        tokens=tokens,
        types=types,
        merges=[m if isinstance(m, str) else " ".join(m) for m in tokenizer.model.merges],
        # Without one, libllama would take an ordinary token for it.
        bos_id=(bos_ids or end_ids)[0],
        end_ids=end_ids,
        add_bos=bool(bos_ids) and (tokenizer.adds_token_at(0) if add_bos is None else add_bos),
        add_eos=tokenizer.adds_token_at(-1) if add_eos is None else add_eos,
        chat_template=settings.chat_template,
    )


def _token_table(
    source: Source, tokenizer: TokenizerJson, family: Family, size: int
) -> tuple[list[str], list[TokenType]]:
    bpe = tokenizer.model
    if not bpe.merges or max(bpe.vocab.values(), default=size) >= size:
        raise source.unsupported(f"its tokenizer does not fit its {size:,} embeddings")
    byte_tokens = _BYTE_TOKENS if family == "sentencepiece" else frozenset()
    if not byte_tokens <= bpe.vocab.keys():
        raise source.unsupported("its tokenizer lacks a token for some bytes")

    # Embeddings are often padded past the tokenizer's last id.
    tokens = [f"<|unused_{token_id}|>" for token_id in range(size)]
    types = [TokenType.UNUSED] * size
    for text, token_id in bpe.vocab.items():
        tokens[token_id] = text
        types[token_id] = TokenType.BYTE if text in byte_tokens else TokenType.NORMAL
    for added in tokenizer.added_tokens:
        if added.id < size:  # Some add a padding token that has no embedding.
            tokens[added.id] = added.content
            types[added.id] = TokenType.CONTROL if added.special else TokenType.USER_DEFINED
    if family == "sentencepiece" and bpe.unk_token in bpe.vocab:
        types[bpe.vocab[bpe.unk_token]] = TokenType.UNKNOWN
    if len(set(tokens)) < size:  # libllama aborts on this.
        raise source.unsupported("its tokenizer gives two ids to one token")
    return tokens, types


def _ids(tokens: list[str], *mentions: str | _NamedToken | int | list[int] | None) -> list[int]:
    """The distinct tokens that these settings mention, in order."""
    ids: list[int] = []
    for mention in mentions:
        match mention:
            case str(text) | _NamedToken(content=text) if text in tokens:
                ids.append(tokens.index(text))
            case int():
                ids.append(mention)
            case list():
                ids.extend(mention)
    return [token_id for token_id in dict.fromkeys(ids) if 0 <= token_id < len(tokens)]
