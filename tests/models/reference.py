"""Each family's forward pass in numpy, on the weights as transformers lays them out."""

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


def gelu(x):
    return x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))


def silu(x):
    return x / (1 + np.exp(-x))


def linear(weights, name, x):
    return x @ weights[f"{name}.weight"].T + weights.get(f"{name}.bias", 0)


def attend(q, k, v, visible=True):
    """Each of q, k and v has the shape (heads, tokens, head)."""
    attention = np.exp(q @ k.swapaxes(1, 2) / np.sqrt(q.shape[-1])) * visible
    mixed = attention / attention.sum(-1, keepdims=True) @ v
    return mixed.swapaxes(0, 1).reshape(q.shape[1], -1)


def by_head(x, heads, head):
    split = x.reshape(len(x), -1, head).swapaxes(0, 1)
    return split.repeat(heads // len(split), axis=0)


def decoder_states(config, weights, tokens):
    heads = config["num_attention_heads"]
    head = config.get("head_dim", config["hidden_size"] // heads)
    is_gemma = config["model_type"] == "gemma3_text"
    positions = np.arange(len(tokens))
    distance = positions[:, None] - positions

    def norm(x, name):
        if f"{name}.weight" not in weights:
            return x
        scale = np.sqrt((x * x).mean(-1, keepdims=True) + config["rms_norm_eps"])
        return x / scale * (weights[f"{name}.weight"] + is_gemma)

    def rotated(x, rope):
        frequencies, gain = rope_waves(rope, head)
        turn = gain * np.exp(1j * np.outer(positions, frequencies))
        z = (x[..., : head // 2] + 1j * x[..., head // 2 :]) * turn
        return np.concatenate([z.real, z.imag], -1)

    def attention(x, name, slides):
        rope = {"rope_theta": config["rope_local_base_freq"]} if slides else config
        q, k, v = (by_head(linear(weights, f"{name}.{n}_proj", x), heads, head) for n in "qkv")
        q, k = rotated(norm(q, f"{name}.q_norm"), rope), rotated(norm(k, f"{name}.k_norm"), rope)
        visible = (distance >= 0) & (distance < (config["sliding_window"] if slides else np.inf))
        return linear(weights, f"{name}.o_proj", attend(q, k, v, visible))

    def mlp(x, name):
        if f"{name}.gate.weight" in weights:
            shares = np.exp(linear(weights, f"{name}.gate", x))
            shares *= shares >= np.sort(shares)[:, [-config["num_experts_per_tok"]]]
            shares /= shares.sum(-1, keepdims=True)
            return sum(s[:, None] * mlp(x, f"{name}.experts.{i}") for i, s in enumerate(shares.T))
        gate, up = (linear(weights, f"{name}.{part}_proj", x) for part in ("gate", "up"))
        return linear(weights, f"{name}.down_proj", (gelu if is_gemma else silu)(gate) * up)

    x = weights["model.embed_tokens.weight"][tokens].astype(np.float64)
    x *= np.sqrt(config["hidden_size"]) if is_gemma else 1
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        slides = is_gemma and (index + 1) % config["sliding_window_pattern"]
        attended = attention(norm(x, f"{layer}.input_layernorm"), f"{layer}.self_attn", slides)
        if is_gemma:
            x = x + norm(attended, f"{layer}.post_attention_layernorm")
            fed = mlp(norm(x, f"{layer}.pre_feedforward_layernorm"), f"{layer}.mlp")
            x = x + norm(fed, f"{layer}.post_feedforward_layernorm")
        else:
            x = x + attended
            x = x + mlp(norm(x, f"{layer}.post_attention_layernorm"), f"{layer}.mlp")
    return norm(x, "model.norm")


def reference_logits(config, weights, tokens):
    output = weights.get("lm_head.weight", weights["model.embed_tokens.weight"])
    return decoder_states(config, weights, tokens) @ output.T


def encoder_states(config, weights, tokens):
    heads = config["num_attention_heads"]

    def norm(x, name):
        x = (x - x.mean(-1, keepdims=True)) / x.std(-1, keepdims=True)
        return x * weights[f"{name}.LayerNorm.weight"] + weights[f"{name}.LayerNorm.bias"]

    first = config["pad_token_id"] + 1 if config["model_type"] == "xlm-roberta" else 0
    x = weights["embeddings.word_embeddings.weight"][tokens].astype(np.float64)
    x += weights["embeddings.position_embeddings.weight"][first : first + len(tokens)]
    x = norm(x + weights["embeddings.token_type_embeddings.weight"][0], "embeddings")
    for index in range(config["num_hidden_layers"]):
        layer = f"encoder.layer.{index}"
        parts = (f"{layer}.attention.self.{part}" for part in ("query", "key", "value"))
        split = (by_head(linear(weights, part, x), heads, x.shape[1] // heads) for part in parts)
        attended = linear(weights, f"{layer}.attention.output.dense", attend(*split))
        x = norm(x + attended, f"{layer}.attention.output")
        inner = gelu(linear(weights, f"{layer}.intermediate.dense", x))
        x = norm(x + linear(weights, f"{layer}.output.dense", inner), f"{layer}.output")
    return x
