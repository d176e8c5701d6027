"""How an embedder makes one vector of a text, as sentence-transformers reads it from the repo."""

from dataclasses import dataclass
from typing import Annotated, Any

import msgspec
from gguf import GGUFWriter, PoolingType

from slotwise.models.convert.config import ModelSpec, Purpose
from slotwise.models.convert.source import USE_A_GGUF, SourceFolder

MODULES = "modules.json"
_OTHER_ENCODERS = (
    "a model such as sentence-transformers/all-MiniLM-L6-v2 to embed, or "
    "cross-encoder/ms-marco-MiniLM-L6-v2 to rerank"
)
# A GGUF that others made of such a model usually lacks the same step, and says nothing.
USE_ANOTHER_ENCODER = f"Run it with sentence-transformers, or use {_OTHER_ENCODERS}"
USE_A_GGUF_OR_ANOTHER_ENCODER = f"{USE_A_GGUF}. Otherwise, use {_OTHER_ENCODERS}"
# By their names in old and in new versions of sentence-transformers.
_MODES = {
    "mean_tokens": PoolingType.MEAN,
    "mean": PoolingType.MEAN,
    "cls_token": PoolingType.CLS,
    "cls": PoolingType.CLS,
    "lasttoken": PoolingType.LAST,
}
Length = Annotated[float, msgspec.Meta(ge=1)]  # 1e30 stands for no limit.


class _Module(msgspec.Struct):
    type: str
    path: str = ""

    @property
    def name(self) -> str:
        is_standard = self.type.startswith("sentence_transformers.")
        return self.type.rpartition(".")[2] if is_standard else self.type


class _PoolingConfig(msgspec.Struct):
    pooling_mode: str | list[str] | None = None
    include_prompt: bool = True


class _InputConfig(msgspec.Struct):
    max_seq_length: Length | None = None
    do_lower_case: bool = False
    modality_config: dict[str, Any] | None = None
    processing_kwargs: dict[str, Any] | None = None


class _TokenizerLimit(msgspec.Struct):
    model_max_length: Length | None = None


class _EncodingConfig(msgspec.Struct):
    prompts: dict[str, str | None] | None = None
    default_prompt_name: str | None = None
    truncate_dim: int | None = None


@dataclass(frozen=True)
class Pooling:
    type: PoolingType
    window: int
    lowercases: bool
    prompts: dict[str, str]
    default_prompt: str

    def add_metadata(self, writer: GGUFWriter) -> None:
        writer.add_pooling_type(self.type)
        for name, text in self.prompts.items():
            writer.add_string(f"slotwise.prompt.{name}", text)
        if self.default_prompt:
            writer.add_string("slotwise.default_prompt", self.default_prompt)


def read_pooling(model: ModelSpec) -> Pooling:
    source = model.source
    inputs = source.read("sentence_bert_config.json", _InputConfig, optional=True)
    limit = source.read("tokenizer_config.json", _TokenizerLimit, optional=True).model_max_length
    window = int(min(model.window, inputs.max_seq_length or limit or model.window))
    config = source.read("config_sentence_transformers.json", _EncodingConfig, optional=True)
    prompts = {name: text for name, text in (config.prompts or {}).items() if text}
    default_prompt = prompts.get(config.default_prompt_name or "", "")

    modules = source.read(MODULES, list[_Module], optional=True)
    names = [module.name for module in modules]
    reranks = model.purpose is Purpose.RERANK
    # Normalize needs nothing of the file: slotwise scales vectors to a length of one.
    expected = ["Transformer"] if reranks else ["Transformer", "Pooling"]
    if "LogitScore" in names:  # As in Qwen3-Reranker, whose GGUF files rerank.
        cause = "it is a reranker that scores by the next token"
        raise source.unsupported(cause, USE_A_GGUF_OR_ANOTHER_ENCODER)
    if modules and names not in (expected, [*expected, "Normalize"]):
        raise source.unsupported(
            f"its modules are {', '.join(names)}, and slotwise runs only Transformer, Pooling and "
            "Normalize",
            USE_ANOTHER_ENCODER,
        )
    if "message" in (inputs.modality_config or {}) or inputs.processing_kwargs:
        cause = "it prepares its inputs with a chat template or with processing_kwargs"
        raise source.unsupported(cause, USE_ANOTHER_ENCODER)
    if config.truncate_dim and config.truncate_dim < model.config.hidden_size:
        raise source.unsupported(
            f"it cuts its vectors to {config.truncate_dim} values",
            "Take truncate_dim out of config_sentence_transformers.json in a local copy, and ask "
            "for that many dimensions when you embed",
        )
    if reranks:
        kind = PoolingType.RANK
    elif modules:
        kind = _pooling_type(source, f"{modules[1].path}/config.json", bool(default_prompt))
    else:
        kind = PoolingType.MEAN
    return Pooling(kind, window, inputs.do_lower_case, prompts, default_prompt)


def _pooling_type(source: SourceFolder, file: str, has_default_prompt: bool) -> PoolingType:
    fields = source.read(file, dict[str, Any])
    config = source.parse(file, fields, _PoolingConfig)
    modes = config.pooling_mode or [
        key.removeprefix("pooling_mode_")
        for key, value in fields.items()
        if key.startswith("pooling_mode_") and value
    ]
    mode = modes if isinstance(modes, str) else " and ".join(modes) or "mean"
    if mode not in _MODES:
        raise source.unsupported(f"it pools by {mode}", USE_ANOTHER_ENCODER)
    if has_default_prompt and not config.include_prompt and _MODES[mode] != PoolingType.LAST:
        raise source.unsupported("it leaves its prompt out of the pooling", USE_ANOTHER_ENCODER)
    return _MODES[mode]
