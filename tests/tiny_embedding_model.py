"""A tiny random-weight BERT: it attends both ways, has no KV memory and makes no text.

Its WordPiece vocabulary spells a lower-case word letter by letter, so a letter costs one token.
"""

from pathlib import Path
from string import ascii_lowercase

import numpy as np
from gguf import GGUFWriter, LlamaFileType, PoolingType, TokenType

from tests.tiny_models import VOCABULARY, _add_vocabulary, _Model

LAYERS, WIDTH, FFN_WIDTH, HEADS = 2, 64, 128, 4
PAD, UNKNOWN, CLS, SEP, MASK = range(5)
_CONTROLS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
# GGUF marks the piece that starts a word, where BERT marks those that go on with one.
TOKENS = [*_CONTROLS, *(f"▁{letter}" for letter in ascii_lowercase), *ascii_lowercase]


def bert_weights(context):
    rng = np.random.default_rng(0)
    weights = {
        "token_embd.weight": rng.normal(0, 1, (len(TOKENS), WIDTH)),
        "token_types.weight": rng.normal(0, 0.1, (2, WIDTH)),
        "position_embd.weight": rng.normal(0, 0.5, (context, WIDTH)),
    }
    shapes = dict.fromkeys(("attn_q", "attn_k", "attn_v", "attn_output"), (WIDTH, WIDTH))
    shapes |= {"ffn_up": (FFN_WIDTH, WIDTH), "ffn_down": (WIDTH, FFN_WIDTH)}
    norms = ["token_embd_norm"]
    for block in (f"blk.{layer}" for layer in range(LAYERS)):
        norms += [f"{block}.attn_output_norm", f"{block}.layer_output_norm"]
        for name, (rows, columns) in shapes.items():
            weights[f"{block}.{name}.weight"] = rng.normal(0, columns**-0.5, (rows, columns))
            weights[f"{block}.{name}.bias"] = rng.normal(0, 0.05, rows)
    for norm in norms:
        weights[f"{norm}.weight"] = rng.normal(1, 0.05, WIDTH)
        weights[f"{norm}.bias"] = rng.normal(0, 0.05, WIDTH)
    return {name: values.astype(np.float32) for name, values in weights.items()}


def head_weights(labels=1):
    """A cross-encoder's pooler and classifier."""
    rng = np.random.default_rng(1)
    shapes = {"cls.weight": (WIDTH, WIDTH), "cls.bias": WIDTH}
    shapes |= {"cls.output.weight": (labels, WIDTH), "cls.output.bias": labels}
    return {name: rng.normal(0, 0.2, shape).astype(np.float32) for name, shape in shapes.items()}


def ids_of(text):
    pieces = [piece for word in text.lower().split() for piece in (f"▁{word[0]}", *word[1:])]
    return [CLS, *map(TOKENS.index, pieces), SEP]


def hidden_states(ids, types=0):
    """BERT, written out."""
    weights = bert_weights(128)

    def linear(x, name):
        return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

    def norm(x, name):
        x = (x - x.mean(-1, keepdims=True)) / x.std(-1, keepdims=True)
        return x * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    x = weights["token_embd.weight"][ids] + weights["position_embd.weight"][: len(ids)]
    x = norm(x + weights["token_types.weight"][types], "token_embd_norm")
    for block in (f"blk.{layer}" for layer in range(LAYERS)):
        q, k, v = (linear(x, f"{block}.attn_{n}").reshape(len(ids), HEADS, -1) for n in "qkv")
        attention = np.exp(np.einsum("ihd,jhd->hij", q, k) / np.sqrt(WIDTH / HEADS))
        mixed = np.einsum("hij,jhd->ihd", attention / attention.sum(-1, keepdims=True), v)
        x = x + linear(mixed.reshape(-1, WIDTH), f"{block}.attn_output")
        x = norm(x, f"{block}.attn_output_norm")
        up = linear(x, f"{block}.ffn_up")
        up = up * (1 + np.tanh(np.sqrt(2 / np.pi) * (up + 0.044715 * up**3))) / 2
        x = norm(x + linear(up, f"{block}.ffn_down"), f"{block}.layer_output_norm")
    return x


def write_tiny_bert(
    path, *, pooling="mean", context=128, says_add_bos=None, head=None, prompt=None
) -> Path:
    """`pooling` is mean, cls, rank or none. `head` has further tensors."""
    model = GGUFWriter(path, "bert")
    model.add_name("tiny-bert")
    model.add_file_type(LlamaFileType.ALL_F32)
    model.add_context_length(context)
    model.add_block_count(LAYERS)
    model.add_embedding_length(WIDTH)
    model.add_feed_forward_length(FFN_WIDTH)
    model.add_head_count(HEADS)
    model.add_layer_norm_eps(1e-12)
    model.add_causal_attention(False)
    model.add_pooling_type(PoolingType[pooling.upper()])

    model.add_tokenizer_model("bert")
    model.add_token_list(TOKENS)
    model.add_token_types(
        [TokenType.CONTROL if t in _CONTROLS else TokenType.NORMAL for t in TOKENS]
    )
    model.add_token_type_count(2)
    model.add_pad_token_id(PAD)
    model.add_unk_token_id(UNKNOWN)
    model.add_bos_token_id(CLS)
    model.add_sep_token_id(SEP)
    model.add_mask_token_id(MASK)
    if says_add_bos is not None:
        model.add_add_bos_token(says_add_bos)

    if prompt:
        model.add_string("slotwise.default_prompt", prompt)
    if head and (labels := len(head["cls.output.bias"])) > 1:
        model.add_classifier_output_labels([f"label {n}" for n in range(labels)])

    for name, values in (bert_weights(context) | (head or {})).items():
        model.add_tensor(name, values)
    return _written(model)


def write_tiny_qwen_reranker(path, template) -> Path:
    """With no template it is a plain Qwen3, whose logits for "y" and "n" are the head's."""
    model = _begun(path, "qwen3")
    model.add_layer_norm_rms_eps(1e-5)
    model.heads()
    model.ends()
    for block in model.blocks("attn_norm", "ffn_norm"):
        model.attention(block, normed=True)
        model.feed_forward(block)
    if template:
        model.tensor("cls.output.weight", model.tensors[0]["output.weight"].tensor[list(b"yn")])
        model.add_pooling_type(PoolingType.RANK)
        model.add_classifier_output_labels(["yes", "no"])
        model.add_chat_template([{"name": "rerank", "template": template}])
    return _written(model)


def write_tiny_modern_bert(path) -> Path:
    """Its norms come before each part, so a residual outlives the norm that reads it."""
    model = _begun(path, "modern-bert")
    model.add_layer_norm_eps(1e-5)
    model.add_causal_attention(False)
    model.add_sliding_window(16)
    model.heads(kv_heads=HEADS)
    model.tensor("token_embd.weight", model.rng.normal(0, 1, (VOCABULARY, WIDTH)))
    model.norm("token_embd_norm")
    model.norm("output_norm")
    for block in model.blocks("attn_norm", "ffn_norm"):
        model.matrix(f"{block}.attn_qkv", 3 * WIDTH, WIDTH)
        model.matrix(f"{block}.attn_output", WIDTH, WIDTH)
        model.matrix(f"{block}.ffn_up", 2 * FFN_WIDTH, WIDTH)
        model.matrix(f"{block}.ffn_down", WIDTH, FFN_WIDTH)
    return _written(model)


def _begun(path, architecture):
    model = _Model(path, architecture, 2048, seed=0)
    model.add_context_length(2048)
    model.add_block_count(LAYERS)
    model.add_embedding_length(WIDTH)
    model.add_feed_forward_length(FFN_WIDTH)
    _add_vocabulary(model)
    return model


def _written(model) -> Path:
    model.write_header_to_file()
    model.write_kv_data_to_file()
    model.write_tensors_to_file()
    model.close()
    return model.path
