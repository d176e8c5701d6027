"""A tiny random repo of each family, laid out as the real ones on Hugging Face are."""

import json
from dataclasses import dataclass, field, replace

import numpy as np

from tests.models.files import CONFIG, llama_weights, safetensors
from tests.models.tiny_tokenizers import template, tokenizer_json


@dataclass(frozen=True)
class TinyRepo:
    config: dict
    tokenizer: dict
    documents: dict = field(default_factory=dict)  # More JSON files, by stem.

    @property
    def is_encoder(self):
        return "type_vocab_size" in self.config

    @property
    def weights(self):
        return (encoder_weights if self.is_encoder else decoder_weights)(self.config)

    def changed(self, documents=(), **settings):
        documents = self.documents | dict(documents)
        return replace(self, config=self.config | settings, documents=documents)

    def small_files(self):
        documents = {"config": self.config, "tokenizer": self.tokenizer} | self.documents
        return {f"{stem}.json": json.dumps(value).encode() for stem, value in documents.items()}

    def files(self, weights=None):
        stored = safetensors(weights or self.saved_weights)
        return self.small_files() | {"model.safetensors": stored}

    @property
    def saved_weights(self):
        """Under the names that the repo's class gives them."""
        weights = self.weights
        if not self.is_encoder and "modules" in self.documents:
            return {k.removeprefix("model."): v for k, v in weights.items() if "lm_head" not in k}
        if "id2label" not in self.config:
            return weights
        prefix = "bert." if self.config["model_type"] == "bert" else "roberta."
        return {prefix * (not k.startswith("classifier")) + k: v for k, v in weights.items()}


def random_tensors(shapes):
    """Whole numbers of 2**-9, or near one for a norm, which bfloat16 holds exactly."""
    rng = np.random.default_rng(1)

    def tensor(name, shape):
        if name.lower().endswith("norm.weight"):
            return rng.integers(48, 96, shape) / 64
        return rng.integers(-127, 128, shape) / 512

    return {name: tensor(name, shape).astype(np.float32) for name, shape in shapes.items()}


def decoder_weights(config):
    """Llama's, and what the family adds to them."""
    weights, kind, width = llama_weights(config), config["model_type"], config["hidden_size"]
    shapes = {}
    for layer in (f"model.layers.{index}" for index in range(config["num_hidden_layers"])):
        if kind == "qwen2":
            for name in (f"{layer}.self_attn.{part}_proj" for part in "qkv"):
                shapes[f"{name}.bias"] = len(weights[f"{name}.weight"])
        if kind in ("qwen3", "qwen3_moe", "gemma3_text"):
            shapes |= {f"{layer}.self_attn.{n}_norm.weight": config["head_dim"] for n in "qk"}
        if kind == "gemma3_text":
            shapes |= {f"{layer}.{n}_feedforward_layernorm.weight": width for n in ("pre", "post")}
        if kind == "qwen3_moe":
            experts, inner = config["num_experts"], config["moe_intermediate_size"]
            shapes[f"{layer}.mlp.gate.weight"] = (experts, width)
            for part in ("gate", "up", "down"):
                del weights[f"{layer}.mlp.{part}_proj.weight"]
                shape = (width, inner) if part == "down" else (inner, width)
                for expert in range(experts):
                    shapes[f"{layer}.mlp.experts.{expert}.{part}_proj.weight"] = shape
    weights |= random_tensors(shapes)
    if kind == "gemma3_text":
        weights |= {name: value - 1 for name, value in weights.items() if "norm" in name}
    return weights


def encoder_weights(config):
    width, inner = config["hidden_size"], config["intermediate_size"]
    modules = {"embeddings.LayerNorm": (width,)}
    for layer in (f"encoder.layer.{index}" for index in range(config["num_hidden_layers"])):
        for part in ("self.query", "self.key", "self.value", "output.dense"):
            modules[f"{layer}.attention.{part}"] = (width, width)
        modules[f"{layer}.attention.output.LayerNorm"] = (width,)
        modules[f"{layer}.intermediate.dense"] = (inner, width)
        modules[f"{layer}.output.dense"] = (width, inner)
        modules[f"{layer}.output.LayerNorm"] = (width,)
    if "id2label" in config:
        dense, score = HEADS[config["model_type"]]
        modules |= {dense: (width, width), score: (1, width)}
    else:
        modules["pooler.dense"] = (width, width)
    return random_tensors(
        {
            "embeddings.word_embeddings.weight": (config["vocab_size"], width),
            "embeddings.position_embeddings.weight": (config["max_position_embeddings"], width),
            "embeddings.token_type_embeddings.weight": (config["type_vocab_size"], width),
        }
        | {f"{name}.weight": shape for name, shape in modules.items()}
        | {f"{name}.bias": shape[:1] for name, shape in modules.items()}
    )


def modules(*names):
    return [
        {
            "idx": index,
            "name": str(index),
            "path": f"{index}_{name}" if index else "",
            "type": f"sentence_transformers.models.{name}",
        }
        for index, name in enumerate(names)
    ]


def pooled_by(mode):
    """The files of sentence-transformers."""
    return {
        "modules": modules("Transformer", "Pooling", "Normalize"),
        "1_Pooling/config": {"word_embedding_dimension": 64, f"pooling_mode_{mode}": True},
        "sentence_bert_config": {"max_seq_length": 40, "do_lower_case": False},
    }


def _decoder(model_type, stem, kind, **settings):
    config = CONFIG | {"model_type": model_type, "architectures": [f"{stem}ForCausalLM"]}
    special = {"bos_token": "<go>", "eos_token": "<stop>", "pad_token": "<done>"}
    named = {"tokenizer_config": special | {"tokenizer_class": "PreTrainedTokenizerFast"}}
    return TinyRepo(config | settings, tokenizer_json(kind), named)


def _encoder(model_type, saved_as, kind, special, **settings):
    tokenizer = tokenizer_json(kind)
    config = {
        "model_type": model_type,
        "architectures": [saved_as],
        "vocab_size": len(tokenizer["model"]["vocab"]),
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "max_position_embeddings": 66,
        "layer_norm_eps": 1e-12,
    }
    return TinyRepo(config | settings, tokenizer, {"tokenizer_config": special})


HEADS = {
    "bert": ("pooler.dense", "classifier"),
    "xlm-roberta": ("classifier.dense", "classifier.out_proj"),
}
GENERATORS = {
    "llama": _decoder("llama", "Llama", "llama-bpe"),
    "mistral": _decoder("mistral", "Mistral", "metaspace-first", head_dim=32, sliding_window=None),
    "qwen2": _decoder("qwen2", "Qwen2", "qwen2", tie_word_embeddings=True),
    "qwen3": _decoder("qwen3", "Qwen3", "qwen2", head_dim=32),
    "qwen3_moe": _decoder(
        "qwen3_moe",
        "Qwen3Moe",
        "qwen2",
        head_dim=32,
        num_experts=4,
        num_experts_per_tok=2,
        moe_intermediate_size=32,
        norm_topk_prob=True,
    ),
    "gemma3_text": _decoder(
        "gemma3_text",
        "Gemma3",
        "gemma",
        head_dim=32,
        query_pre_attn_scalar=32,
        tie_word_embeddings=True,
        sliding_window=8,
        sliding_window_pattern=2,
        rope_local_base_freq=50,
        rope_scaling={"rope_type": "linear", "factor": 8.0},
    ),
}
_BERT = _encoder(
    "bert",
    "BertModel",
    "uncased",
    {f"{role}_token": f"[{role.upper()}]" for role in ("cls", "sep", "pad", "unk", "mask")},
    type_vocab_size=2,
    pad_token_id=0,
)
_ROBERTA = _encoder(
    "xlm-roberta",
    "XLMRobertaModel",
    "unigram",
    {"bos_token": "<s>", "eos_token": "</s>", "sep_token": "</s>", "pad_token": "<pad>"},
    type_vocab_size=1,
    pad_token_id=1,
)
# Like Qwen3-Embedding, it ends each text with a token that is not the one it calls EOS.
_ENDING = {"post_processor": template(["A", "<done>"], ["A", "B", "<done>"], {"<done>": 5})}
_QWEN3 = replace(GENERATORS["qwen3"], tokenizer=GENERATORS["qwen3"].tokenizer | _ENDING)
EMBEDDERS = {
    "bert": _BERT.changed(pooled_by("mean_tokens")),
    "xlm-roberta": _ROBERTA.changed(pooled_by("cls_token")),
    "qwen3": _QWEN3.changed(pooled_by("lasttoken"), tie_word_embeddings=True),
}
RERANKERS = {
    repo.config["model_type"]: repo.changed(
        architectures=[f"{stem}ForSequenceClassification"], id2label={"0": "LABEL_0"}
    )
    for stem, repo in (("Bert", _BERT), ("XLMRoberta", _ROBERTA))
}


def with_tokenizer(kind):
    """A repo of a family that has this kind of tokenizer."""
    encoders = {"uncased": _BERT, "cased": _BERT, "unigram": _ROBERTA}
    return replace(encoders.get(kind, GENERATORS["llama"]), tokenizer=tokenizer_json(kind))


def _configured(repo, **settings):
    return repo.changed({"tokenizer_config": repo.documents["tokenizer_config"] | settings})


# Repos whose tokenizer_config.json disagrees with their tokenizer.json, a text and its ids.
OVERRIDES = {
    "case": (_configured(_BERT, do_lower_case=False), "A", [9]),
    "added token": (
        _configured(GENERATORS["qwen3"], added_tokens_decoder={"269": {"content": "<call>"}}),
        "<call>",
        [269],
    ),
}
