"""Tiny LoRA adapters for the Llama of files.py: as PEFT saves them, and as GGUF files."""

import json

import gguf
import numpy as np

from tests.models.files import CONFIG, llama_weights, safetensors

WEIGHTS = llama_weights(CONFIG)
MODULES = [name.removesuffix(".weight") for name, each in WEIGHTS.items() if each.ndim == 2]
PEFT = {"peft_type": "LORA", "r": 4, "lora_alpha": 6, "base_model_name_or_path": "org/base"}


def random_pairs(modules=MODULES, rank=lambda module: 4, seed=0):
    """A and B by module. Their product has the shape of a layer, or of an embedding transposed."""
    rng, pairs = np.random.default_rng(seed), {}
    for module in modules:
        rows, columns = WEIGHTS[f"{module}.weight"].shape[:: -1 if "embed" in module else 1]
        shapes = (rank(module), columns), (rows, rank(module))
        pairs[module] = [rng.normal(0, 0.12, shape).astype(np.float32) for shape in shapes]
    return pairs


def peft_folder(pairs=None, extra=(), **config):
    tensors = dict(extra)
    for module, pair in (random_pairs() if pairs is None else pairs).items():
        for half, values in zip("AB", pair, strict=True):
            part = f"lora_embedding_{half}" if "embed" in module else f"lora_{half}.weight"
            tensors[f"base_model.model.{module}.{part}"] = values
    return {
        "adapter_config.json": json.dumps(PEFT | config).encode(),
        "adapter_model.safetensors": safetensors(tensors, "F32"),
    }


def merged(pairs, scale):
    weights = dict(WEIGHTS)
    for module, (a, b) in pairs.items():
        change = scale(module) * b @ a
        weights[f"{module}.weight"] = WEIGHTS[f"{module}.weight"] + (
            change.T if "embed" in module else change
        )
    return weights


def write_gguf_adapter(path, tensors, architecture="llama", alpha=8.0, **metadata):
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", alpha)
    for key, value in metadata.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, values in tensors.items():
        writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
