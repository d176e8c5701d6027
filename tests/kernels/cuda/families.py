"""Tiny models of the families that run on the GPU kernels, with each one's rarer parts."""

import numpy as np
from gguf import RopeScalingType

from tests.kernels.families import MORE_FAMILIES
from tests.tiny_models import (
    FAMILIES,
    FFN_WIDTH,
    HEAD_WIDTH,
    HEADS,
    KV_HEADS,
    SLIDING_WINDOW,
    VOCABULARY,
    WIDTH,
)

EXPERTS, EXPERT_WIDTH = 6, 32


def _mistral3(model):
    """Its queries grow with the position, and its rotation is stretched."""
    FAMILIES["llama"](model)
    model.tensor("rope_freqs.weight", np.linspace(1, 4, HEAD_WIDTH // 2))
    model.add_rope_scaling_type(RopeScalingType.YARN)
    model.add_rope_scaling_factor(4.0)
    model.add_rope_scaling_orig_ctx_len(24)
    model.add_attn_temperature_scale(0.5)


def _qwen2(model):
    FAMILIES["llama"](model)
    for block in model.blocks():
        for name, heads in ("q", HEADS), ("k", KV_HEADS), ("v", KV_HEADS):
            model.tensor(f"{block}.attn_{name}.bias", model.rng.normal(0, 0.3, heads * HEAD_WIDTH))


def _qwen3(model):
    model.heads()
    model.ends()
    for block in model.blocks("attn_norm", "ffn_norm"):
        model.attention(block, normed=True)
        model.feed_forward(block)


def _add_experts(model):
    model.add_expert_count(EXPERTS)
    model.add_expert_used_count(3)
    model.add_expert_feed_forward_length(EXPERT_WIDTH)


def _qwen3moe(model):
    model.heads()
    model.ends()
    _add_experts(model)
    for block in model.blocks("attn_norm", "ffn_norm"):
        model.attention(block, normed=True)
        model.matrix(f"{block}.ffn_gate_inp", EXPERTS, WIDTH)
        model.feed_forward(block, "_exps", (EXPERTS,), EXPERT_WIDTH)


def _qwen35moe(model):
    dense = model.feed_forward

    def experts(block):
        model.matrix(f"{block}.ffn_gate_inp", EXPERTS, WIDTH)
        model.matrix(f"{block}.ffn_gate_inp_shexp", WIDTH)
        dense(block, "_exps", (EXPERTS,), EXPERT_WIDTH)
        dense(block, "_shexp", (), EXPERT_WIDTH)

    model.feed_forward = experts
    FAMILIES["qwen35"](model)
    _add_experts(model)
    model.add_expert_shared_feed_forward_length(EXPERT_WIDTH)


def _gemma4(model):
    """Heads that vary by layer, layers that read another's cells, embeddings by layer, experts."""
    sliding, wide, by_layer = [True, False, True, False], 2 * HEAD_WIDTH, 16
    model.add_block_count(len(sliding))
    model.heads(kv_heads=[KV_HEADS, 1] * 2, rotated=wide)
    model.add_uint32("gemma4.rope.dimension_count_swa", HEAD_WIDTH)
    for kind in "key", "value":
        model.add_uint32(f"gemma4.attention.{kind}_length", wide)
        model.add_uint32(f"gemma4.attention.{kind}_length_swa", HEAD_WIDTH)
    model.add_sliding_window(SLIDING_WINDOW)
    model.add_sliding_window_pattern(sliding)
    model.add_shared_kv_layers(2)
    model.add_embedding_length_per_layer_input(by_layer)
    model.add_final_logit_softcapping(5.0)
    _add_experts(model)
    model.matrix("token_embd", VOCABULARY, WIDTH)
    model.norm("output_norm")
    model.matrix("per_layer_token_embd", VOCABULARY, by_layer * len(sliding))
    model.matrix("per_layer_model_proj", by_layer * len(sliding), WIDTH)
    model.norm("per_layer_proj_norm", by_layer)
    model.tensor("rope_freqs.weight", np.where(np.arange(wide // 2) < 4, 1, 1e30))
    for layer, slides in enumerate(sliding):
        block = f"blk.{layer}"
        head, kv_heads = (HEAD_WIDTH, KV_HEADS) if slides else (wide, 1)
        for norm in "attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm", "post_norm":
            model.norm(f"{block}.{norm}")
        model.matrix(f"{block}.attn_q", HEADS * head, WIDTH)
        model.matrix(f"{block}.attn_output", WIDTH, HEADS * head)
        # Its scores have no scale of their own.
        model.tensor(f"{block}.attn_q_norm.weight", np.full(head, head**-0.5))
        if layer < 2:
            model.norm(f"{block}.attn_k_norm", head)
            for name in ("k", "v") if slides else ("k",):
                model.matrix(f"{block}.attn_{name}", kv_heads * head, WIDTH)
        model.feed_forward(block, width=FFN_WIDTH)
        model.matrix(f"{block}.inp_gate", by_layer, WIDTH)
        model.matrix(f"{block}.proj", WIDTH, by_layer)
        model.tensor(f"{block}.layer_output_scale.weight", [0.8])
    model.matrix("blk.1.ffn_gate_inp", EXPERTS, WIDTH)
    model.tensor("blk.1.ffn_gate_inp.scale", model.rng.normal(8, 0.5, WIDTH))
    for norm in "pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2":
        model.norm(f"blk.1.{norm}")
    model.matrix("blk.1.ffn_gate_up_exps", EXPERTS, 2 * EXPERT_WIDTH, WIDTH)
    model.matrix("blk.1.ffn_down_exps", EXPERTS, WIDTH, EXPERT_WIDTH)
    model.tensor("blk.1.ffn_down_exps.scale", model.rng.normal(1, 0.3, EXPERTS))


TAKEN = {
    **{name: FAMILIES[name] for name in ("llama", "gemma3", "qwen35", "qwen2vl")},
    **MORE_FAMILIES,
    "mistral3": _mistral3,
    "qwen2": _qwen2,
    "qwen3": _qwen3,
    "qwen3moe": _qwen3moe,
    "qwen35moe": _qwen35moe,
    "gemma4": _gemma4,
}
