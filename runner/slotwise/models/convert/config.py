"""A Llama config.json, and the GGUF metadata and tensors that it implies.

A setting that libllama would not reproduce is refused, never dropped.
"""

import math
from collections.abc import Iterator
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np
from gguf import MODEL_ARCH, GGUFWriter, RopeScalingType, get_tensor_name_map
from msgspec import Meta
from numpy.typing import NDArray

from slotwise.models.convert.source import Source

Count = Annotated[int, Meta(ge=1, lt=2**31)]
Positive = Annotated[float, Meta(gt=0, le=1e30)]

EMBEDDING = "model.embed_tokens.weight"
OUTPUT = "lm_head.weight"


class _Architecture(msgspec.Struct):
    model_type: str = "unknown"
    architectures: list[str] | None = None
    quantization_config: dict[str, Any] | None = None


class TensorSpec(NamedTuple):
    source_name: str
    name: str
    shape: tuple[int, ...]
    rotary: bool  # Rope applies to its output, so its rows are reordered.


class LlamaConfig(msgspec.Struct, frozen=True):
    """Absent fields have the defaults that transformers gives them."""

    vocab_size: Annotated[int, Meta(ge=1, le=2**22)]
    hidden_size: Count
    intermediate_size: Count
    num_hidden_layers: Annotated[int, Meta(ge=1, le=512)]
    num_attention_heads: Count
    num_key_value_heads: Count | None = None
    head_dim: Annotated[int, Meta(ge=2, le=2**16)] | None = None
    max_position_embeddings: Count = 2048
    rms_norm_eps: Positive = 1e-6
    hidden_act: str = "silu"
    attention_bias: bool = False
    mlp_bias: bool = False
    tie_word_embeddings: bool = False
    partial_rotary_factor: float | None = None
    rope_theta: Positive = 10_000
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None  # transformers 5 moved both of the above here.
    bos_token_id: int | None = None
    eos_token_id: int | list[int] | None = None

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    def add_metadata(self, writer: GGUFWriter) -> None:
        writer.add_vocab_size(self.vocab_size)
        writer.add_context_length(self.max_position_embeddings)
        writer.add_embedding_length(self.hidden_size)
        writer.add_feed_forward_length(self.intermediate_size)
        writer.add_block_count(self.num_hidden_layers)
        writer.add_head_count(self.num_attention_heads)
        writer.add_head_count_kv(self.kv_heads)
        writer.add_key_length(self.head_size)
        writer.add_value_length(self.head_size)
        writer.add_rope_dimension_count(self.head_size)
        writer.add_layer_norm_rms_eps(self.rms_norm_eps)

    def tensors(self) -> Iterator[TensorSpec]:
        width, inner = self.hidden_size, self.intermediate_size
        queries, keys = self.num_attention_heads * self.head_size, self.kv_heads * self.head_size
        layer = (
            ("input_layernorm", (width,), False),
            ("self_attn.q_proj", (queries, width), self.attention_bias),
            ("self_attn.k_proj", (keys, width), self.attention_bias),
            ("self_attn.v_proj", (keys, width), self.attention_bias),
            ("self_attn.o_proj", (width, queries), self.attention_bias),
            ("post_attention_layernorm", (width,), False),
            ("mlp.gate_proj", (inner, width), self.mlp_bias),
            ("mlp.up_proj", (inner, width), self.mlp_bias),
            ("mlp.down_proj", (width, inner), self.mlp_bias),
        )
        names = get_tensor_name_map(MODEL_ARCH.LLAMA, self.num_hidden_layers)

        def spec(source_name: str, shape: tuple[int, ...]) -> TensorSpec:
            module, _, part = source_name.rpartition(".")
            rotary = module.endswith(("q_proj", "k_proj"))
            return TensorSpec(source_name, f"{names[module]}.{part}", shape, rotary)

        yield spec(EMBEDDING, (self.vocab_size, width))
        for index in range(self.num_hidden_layers):
            for module, shape, has_bias in layer:
                yield spec(f"model.layers.{index}.{module}.weight", shape)
                if has_bias:
                    yield spec(f"model.layers.{index}.{module}.bias", shape[:1])
        yield spec("model.norm.weight", (width,))
        if not self.tie_word_embeddings:
            yield spec(OUTPUT, (self.vocab_size, width))


def read_config(source: Source) -> LlamaConfig:
    kind = source.read("config.json", _Architecture)
    classes = kind.architectures or [kind.model_type]
    if kind.model_type != "llama" or classes[0].lower() not in ("llama", "llamaforcausallm"):
        raise source.unsupported(
            f"its architecture is {classes[0]}, and slotwise converts only LlamaForCausalLM"
        )
    if kind.quantization_config:
        method = kind.quantization_config.get("quant_method", "an unnamed method")
        raise source.unsupported(f"its weights are already quantised, with {method}")
    config = source.read("config.json", LlamaConfig)
    if config.hidden_act not in ("silu", "swish"):
        raise source.unsupported(f"its activation is {config.hidden_act}, not silu")
    if config.num_attention_heads % config.kv_heads or config.head_size % 2 or not config.head_size:
        raise source.unsupported("the head counts and sizes in its config.json do not agree")
    return config


class RopeConfig(msgspec.Struct, frozen=True):
    rope_type: str
    rope_theta: Positive
    original_max_position_embeddings: Count
    partial_rotary_factor: float = 1
    factor: Positive = 1
    low_freq_factor: Positive = 1
    high_freq_factor: Positive = 4
    attention_factor: Positive | None = None
    beta_fast: float = 32
    beta_slow: float = 1
    mscale: float | None = None
    mscale_all_dim: float | None = None
    truncate: bool = True

    def add_metadata(self, writer: GGUFWriter) -> None:
        writer.add_rope_freq_base(self.rope_theta)
        if self.rope_type in ("linear", "yarn"):
            writer.add_rope_scaling_type(RopeScalingType(self.rope_type))
            writer.add_rope_scaling_factor(self.factor)
        if self.rope_type == "yarn":
            writer.add_rope_scaling_orig_ctx_len(self.original_max_position_embeddings)
            if self.attention_factor:
                # libllama multiplies this by YaRN's usual factor; transformers uses it instead.
                usual = 1 + 0.1 * math.log(self.factor)
                writer.add_rope_scaling_attn_factors(self.attention_factor / usual)

    def frequency_divisors(self, head_size: int) -> NDArray[np.float32] | None:
        """Llama 3 slows the long waves by `factor`, keeps the short ones and blends between."""
        if self.rope_type != "llama3":
            return None
        frequencies = self.rope_theta ** -(np.arange(0, head_size, 2) / head_size)
        turns = self.original_max_position_embeddings * frequencies / math.tau
        kept = np.interp(turns, (self.low_freq_factor, self.high_freq_factor), (0, 1))
        return np.asarray(1 / (kept + (1 - kept) / self.factor), np.float32)


def read_rope(source: Source, config: LlamaConfig) -> RopeConfig:
    given = config.rope_scaling or config.rope_parameters or {}
    fields = {
        "rope_type": given.get("type") or "default",
        "rope_theta": (config.rope_parameters or {}).get("rope_theta") or config.rope_theta,
        "original_max_position_embeddings": config.max_position_embeddings,
        "partial_rotary_factor": config.partial_rotary_factor or 1,
    } | {key: value for key, value in given.items() if value is not None}
    try:
        rope = msgspec.convert(fields, RopeConfig)
    except msgspec.ValidationError as error:
        raise source.unsupported(f"its rope scaling is not understood ({error})") from None
    if rope.rope_type not in ("default", "linear", "llama3", "yarn"):
        raise source.unsupported(f"its rope scaling is {rope.rope_type}")
    if rope.rope_type != "default" and ("factor" not in fields or rope.factor < 1):
        raise source.unsupported("its rope scaling lacks a factor of 1 or more")
    if rope.partial_rotary_factor != 1:
        raise source.unsupported("it rotates only part of each head")
    if rope.low_freq_factor > rope.high_freq_factor:
        raise source.unsupported("its rope low_freq_factor is above its high_freq_factor")
    tuning = (rope.beta_fast, rope.beta_slow, rope.truncate, rope.mscale and rope.mscale_all_dim)
    if rope.rope_type == "yarn" and tuning != (32, 1, True, None):
        raise source.unsupported("its YaRN scaling sets beta, mscale or truncate")
    return rope
