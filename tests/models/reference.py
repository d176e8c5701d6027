"""Llama's forward pass in numpy, on the weights as transformers lays them out."""

import numpy as np


def rope_waves(config, head):
    """The frequencies, and the factor on their sines and cosines."""
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    theta = rope.get("rope_theta", config["rope_theta"])
    plain = 1 / theta ** (np.arange(head // 2) * 2 / head)
    slowed, trained = plain / rope.get("factor", 1), rope.get("original_max_position_embeddings")
    match rope.get("rope_type", rope.get("type")):
        case "llama3":
            low, high = rope["low_freq_factor"], rope["high_freq_factor"]
            blend = np.clip((trained * plain / (2 * np.pi) - low) / (high - low), 0, 1)
            return blend * plain + (1 - blend) * slowed, 1
        case "yarn":
            fast, slow = head * np.log(trained / (np.array([32, 1]) * 2 * np.pi)) / np.log(theta**2)
            first, last = max(np.floor(fast), 0), min(np.ceil(slow), head - 1)
            ramp = np.clip((np.arange(head // 2) - first) / (last - first), 0, 1)
            gain = rope.get("attention_factor", 1 + np.log(rope["factor"]) / 10)
            return ramp * slowed + (1 - ramp) * plain, gain
    return slowed, 1


def reference_logits(config, weights, tokens):
    count, heads = len(tokens), config["num_attention_heads"]
    head = config.get("head_dim", config["hidden_size"] // heads)
    frequencies, gain = rope_waves(config, head)
    turn = gain * np.exp(1j * np.outer(np.arange(count), frequencies))

    def norm(x, name):
        scale = np.sqrt((x * x).mean(-1, keepdims=True) + config["rms_norm_eps"])
        return x / scale * weights[f"{name}.weight"]

    def linear(x, name):
        return x @ weights[f"{name}.weight"].T + weights.get(f"{name}.bias", 0)

    def by_head(x):
        split = x.reshape(count, -1, head).swapaxes(0, 1)
        return split.repeat(heads // len(split), axis=0)

    def rotated(x):
        z = (x[..., : head // 2] + 1j * x[..., head // 2 :]) * turn
        return np.concatenate([z.real, z.imag], -1)

    x = weights["model.embed_tokens.weight"][tokens].astype(np.float64)
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        h = norm(x, f"{layer}.input_layernorm")
        q, k, v = (by_head(linear(h, f"{layer}.self_attn.{part}_proj")) for part in "qkv")
        attention = np.tril(np.exp(rotated(q) @ rotated(k).swapaxes(1, 2) / np.sqrt(head)))
        mixed = attention / attention.sum(-1, keepdims=True) @ v
        x = x + linear(mixed.swapaxes(0, 1).reshape(count, -1), f"{layer}.self_attn.o_proj")
        h = norm(x, f"{layer}.post_attention_layernorm")
        gate, up = linear(h, f"{layer}.mlp.gate_proj"), linear(h, f"{layer}.mlp.up_proj")
        x = x + linear(gate / (1 + np.exp(-gate)) * up, f"{layer}.mlp.down_proj")
    output = weights.get("lm_head.weight", weights["model.embed_tokens.weight"])
    return norm(x, "model.norm") @ output.T
