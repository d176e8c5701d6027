"""A Llama config.json, and the GGUF metadata and tensors that it implies."""

from collections.abc import Iterator
from typing import Annotated, Any, NamedTuple

import msgspec
from gguf import GGUFWriter
from msgspec import Meta

from slotwise.models.convert.source import Source

Count = Annotated[int, Meta(ge=1, lt=2**31)]
Positive = Annotated[float, Meta(gt=0, le=1e30)]

EMBEDDING = "model.embed_tokens.weight"
OUTPUT = "lm_head.weight"


class _Kind(msgspec.Struct):
    model_type: str = "unknown"
    architectures: list[str] | None = None
    quantization_config: dict[str, Any] | None = None


class Wanted(NamedTuple):
    source_name: str
    name: str
    shape: tuple[int, ...]
    rotary: bool = False


class Config(msgspec.Struct, frozen=True):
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

    def describe(self, writer: GGUFWriter) -> None:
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

    def tensors(self) -> Iterator[Wanted]:
        width, inner = self.hidden_size, self.intermediate_size
        queries, keys = self.num_attention_heads * self.head_size, self.kv_heads * self.head_size
        layer = (
            ("input_layernorm", "attn_norm", (width,), False),
            ("self_attn.q_proj", "attn_q", (queries, width), self.attention_bias),
            ("self_attn.k_proj", "attn_k", (keys, width), self.attention_bias),
            ("self_attn.v_proj", "attn_v", (keys, width), self.attention_bias),
            ("self_attn.o_proj", "attn_output", (width, queries), self.attention_bias),
            ("post_attention_layernorm", "ffn_norm", (width,), False),
            ("mlp.gate_proj", "ffn_gate", (inner, width), self.mlp_bias),
            ("mlp.up_proj", "ffn_up", (inner, width), self.mlp_bias),
            ("mlp.down_proj", "ffn_down", (width, inner), self.mlp_bias),
        )
        yield Wanted(EMBEDDING, "token_embd.weight", (self.vocab_size, width))
        for index in range(self.num_hidden_layers):
            for theirs, ours, shape, has_bias in layer:
                source_name, name = f"model.layers.{index}.{theirs}", f"blk.{index}.{ours}"
                rotary = ours in ("attn_q", "attn_k")
                yield Wanted(f"{source_name}.weight", f"{name}.weight", shape, rotary)
                if has_bias:
                    yield Wanted(f"{source_name}.bias", f"{name}.bias", shape[:1], rotary)
        yield Wanted("model.norm.weight", "output_norm.weight", (width,))
        if not self.tie_word_embeddings:
            yield Wanted(OUTPUT, "output.weight", (self.vocab_size, width))


def read_config(source: Source) -> Config:
    kind = source.read("config.json", _Kind)
    classes = kind.architectures or [kind.model_type]
    if kind.model_type != "llama" or classes[0].lower() not in ("llama", "llamaforcausallm"):
        raise source.unsupported(
            f"its architecture is {classes[0]}, and slotwise converts only LlamaForCausalLM"
        )
    if kind.quantization_config:
        method = kind.quantization_config.get("quant_method", "an unnamed method")
        raise source.unsupported(f"its weights are already quantised, with {method}")
    config = source.read("config.json", Config)
    if config.hidden_act not in ("silu", "swish"):
        raise source.unsupported(f"its activation is {config.hidden_act}, not silu")
    if config.num_attention_heads % config.kv_heads or config.head_size % 2 or not config.head_size:
        raise source.unsupported("the head counts and sizes in its config.json do not agree")
    return config
