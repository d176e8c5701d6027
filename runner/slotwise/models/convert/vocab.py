"""The vocabulary, the special tokens and the chat template, as GGUF metadata."""

from dataclasses import dataclass

import msgspec
from gguf import GGUFWriter, TokenType

from slotwise.models.convert.config import Config
from slotwise.models.convert.source import Source
from slotwise.models.convert.tokenizer import Family, Tokenizer, recognise

# libllama has no list of end ids, but ends generation on the token under each of these keys.
_END_KEYS = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
_BYTE_TOKENS = frozenset(f"<0x{byte:02X}>" for byte in range(256))


class _Token(msgspec.Struct):
    content: str


class _Settings(msgspec.Struct):
    bos_token: str | _Token | None = None
    eos_token: str | _Token | None = None
    add_bos_token: bool | None = None
    add_eos_token: bool | None = None
    chat_template: str | list[dict[str, str]] | None = None


class _Generation(msgspec.Struct):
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

    def describe(self, writer: GGUFWriter) -> None:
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


def read_vocab(source: Source, config: Config) -> Vocab:
    tokenizer = source.read("tokenizer.json", Tokenizer)
    family = recognise(source, tokenizer)
    tokens, types = _token_table(source, tokenizer, family, config.vocab_size)
    settings, generation = _Settings(), _Generation()
    if source.has("tokenizer_config.json"):
        settings = source.read("tokenizer_config.json", _Settings)
    if source.has("generation_config.json"):
        generation = source.read("generation_config.json", _Generation)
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
    source: Source, tokenizer: Tokenizer, family: Family, size: int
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


def _ids(tokens: list[str], *mentions: str | _Token | int | list[int] | None) -> list[int]:
    """The distinct tokens that these settings mention, in order."""
    ids: list[int] = []
    for mention in mentions:
        match mention:
            case str(text) | _Token(content=text) if text in tokens:
                ids.append(tokens.index(text))
            case int():
                ids.append(mention)
            case list():
                ids.extend(mention)
    return [token_id for token_id in dict.fromkeys(ids) if 0 <= token_id < len(tokens)]
