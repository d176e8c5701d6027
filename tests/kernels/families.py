"""Tiny models for what only the kernels must be shown: softcap, sinks and biased experts."""

import numpy as np

from tests.tiny_models import FFN_WIDTH, HEADS, SLIDING_WINDOW, VOCABULARY, WIDTH


def _gemma2(model):
    """Its output is tied to its embeddings."""
    model.heads()
    model.add_sliding_window(SLIDING_WINDOW)
    model.add_attn_logit_softcapping(1.5)
    model.matrix("token_embd", VOCABULARY, WIDTH)
    model.norm("output_norm")
    for block in model.blocks("attn_norm", "post_attention_norm", "ffn_norm"):
        model.tensor(f"{block}.post_ffw_norm.weight", np.full(WIDTH, 0.25))
        model.attention(block)
        model.feed_forward(block)


def _gpt_oss(model):
    experts = 4
    model.heads()
    model.add_sliding_window(SLIDING_WINDOW)
    model.add_expert_count(experts)
    model.add_expert_used_count(2)
    model.add_expert_feed_forward_length(FFN_WIDTH)
    model.ends()
    biases = {
        "attn_output": WIDTH,
        "ffn_gate_inp": experts,
        "ffn_gate_exps": (experts, FFN_WIDTH),
        "ffn_up_exps": (experts, FFN_WIDTH),
        "ffn_down_exps": (experts, WIDTH),
    }
    for block in model.blocks("attn_norm", "post_attention_norm"):
        model.attention(block)
        model.tensor(f"{block}.attn_sinks.weight", model.rng.normal(2, 1, HEADS))
        model.matrix(f"{block}.ffn_gate_inp", experts, WIDTH)
        model.feed_forward(block, "_exps", (experts,))
        for name, shape in biases.items():
            model.tensor(f"{block}.{name}.bias", model.rng.normal(0, 0.1, shape))


MORE_FAMILIES = {"gemma2": _gemma2, "gpt-oss": _gpt_oss}
