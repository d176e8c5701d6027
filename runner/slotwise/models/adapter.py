"""Checks that a LoRA adapter was made for a model, and that libllama will apply all of it.

An adapter changes each of some weights by the product of two thin matrices, `lora_a` and `lora_b`.
"""

import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path

import msgspec

from slotwise.models.header import Header, read_shard
from slotwise.models.shards import unsplit_stem
from slotwise_protocol.errors import ErrorCode, SlotwiseError

PEFT_CONFIG = "adapter_config.json"
PEFT_WEIGHTS = "adapter_model.safetensors"
BASE_NAME_KEY = "general.base_model.0.name"
EMBEDDING = "token_embd.weight"
MERGE_IT = "Merge it into its base, with PEFT's merge_and_unload(), and use the merged model"

# libllama loads an adapter for these weights, and then never applies it.
_NEVER_ADAPTED = re.compile(r"(cls|position_embd|token_types)\.")
# Words of a name that say who published the weights, or in which format.
_PACKAGING = re.compile(
    r"\b(meta|google|unsloth|hf|gguf|bnb|mlx|awq|gptq|ud|imat|\d+ ?bit|int\d|b?fp?\d+"
    r"|[it]?q\d( (\d|k|nl|x*[sml]))*)\b"
)
_WORD = re.compile(r"\d+(?:\.\d+)?(?:[bm]\b)?|[a-z]+")
_SIZE = re.compile(r"[\d.]+[bm]")

Shapes = Mapping[str, tuple[int, ...]]


def check_adapter(path: Path, name: str, base: Header) -> Header:
    """`name` is what the user calls the adapter."""
    header = read_shard(path)
    kind = header.metadata.get("general.type"), header.metadata.get("adapter.type")
    if kind != ("adapter", "lora"):
        raise refusal(name, "is not a LoRA adapter. If it is a whole model, give it as the model")
    if "adapter.alora.invocation_tokens" in header.array_lengths:
        raise refusal(name, "is an activated LoRA, which slotwise cannot apply")
    if not isinstance(header.metadata.get("adapter.lora.alpha", 0.0), float):
        raise refusal(name, "is damaged: its alpha is not a float. Convert it again")
    recorded = str(header.metadata.get(BASE_NAME_KEY, ""))
    if header.architecture != base.architecture:
        cause = f"its architecture is {header.architecture}, and the model's is {base.architecture}"
        raise other_base(name, recorded, base, cause)
    check_shapes(name, recorded, {tensor.name: tensor.shape for tensor in header.tensors}, base)
    return header


def check_shapes(name: str, recorded: str, shapes: Shapes, base: Header) -> None:
    """`shapes` are the adapter's, in ggml's order. `recorded` is the base that it names."""
    weights = {tensor.name: tensor.shape for tensor in base.tensors}
    if not shapes:
        raise refusal(name, "holds no weights")
    for tensor in shapes:
        weight, _, part = tensor.rpartition(".")
        if part not in ("lora_a", "lora_b") or _NEVER_ADAPTED.match(weight):
            raise refusal(name, f"changes {tensor}, which slotwise cannot apply. {MERGE_IT}")
        a, b = shapes.get(f"{weight}.lora_a", ()), shapes.get(f"{weight}.lora_b", ())
        if weight == EMBEDDING:
            a = a[::-1]
        if min(len(a), len(b)) < 2 or a[1:] != (b[0], *b[2:]):
            raise refusal(name, f"is damaged: it has no matching pair of matrices for {weight}")
        if weight in (EMBEDDING, "output.weight") and _ties_embeddings(base):
            cause = "changes the embeddings or the output, which are one matrix in this model"
            raise refusal(name, f"{cause}. {MERGE_IT}")
        # Such a model is given its tokens as embeddings, which an adapter never sees.
        if weight == EMBEDDING and {"cls.output.weight", "token_types.weight"} <= weights.keys():
            raise refusal(name, f"changes a reranker's embeddings. {MERGE_IT}")
        if weight not in weights:
            raise other_base(name, recorded, base, f"the model has no {weight}")
        fits = (b[1], a[0]) if weight == EMBEDDING else (a[0], *b[1:])
        if fits != weights[weight]:
            cause = f"it needs a {weight} of shape {fits}, and the model's is {weights[weight]}"
            raise other_base(name, recorded, base, cause)


def check_base_name(name: str, adapter: Header, base: Header, repo: str | None) -> None:
    """Shapes cannot tell a model from its instruct version, but their published names can.

    `repo` is where the model was pulled from. A name that a user chose, such as a file's, may
    vouch for an adapter but never refuses one.
    """
    recorded = str(adapter.metadata.get(BASE_NAME_KEY, ""))
    inside = str(base.metadata.get("general.name", ""))
    # Our converter names a model after its folder.
    is_converted = "slotwise.converter_version" in base.metadata
    published = [repo or "", "" if is_converted else inside]
    known = [_words(each) for each in (*published, inside, unsplit_stem(base.paths[0].name))]
    if repo and is_converted and "/" in recorded:
        telling: str | None = repo  # Both are repos of safetensors, so the names are of one kind.
    else:
        telling = next(filter(_names_a_size, published), None) if _names_a_size(recorded) else None
    if telling and _words(recorded) not in known:
        if "slotwise.converter_version" in adapter.metadata:
            way_out = f"remove base_model_name_or_path from its {PEFT_CONFIG}"
        else:
            way_out = f"copy it with `gguf-new-metadata --remove-metadata {BASE_NAME_KEY}`"
        raise refusal(
            name,
            f"was made for {recorded}, and the model is {telling}. Use that base. "
            f"To apply the adapter to this model all the same, {way_out}",
        )


def _words(name: str) -> set[str]:
    spaced = re.sub(r"[^a-z0-9.]+", " ", name.rpartition("/")[2].lower())
    return set(_WORD.findall(_PACKAGING.sub("", spaced)))


def _names_a_size(name: str) -> bool:
    return any(map(_SIZE.fullmatch, _words(name)))


def _ties_embeddings(base: Header) -> bool:
    is_decoder = base.metadata.get(f"{base.architecture}.attention.causal", True)
    return bool(is_decoder) and all(tensor.name != "output.weight" for tensor in base.tensors)


def is_peft(files: Collection[str]) -> bool:
    """Some trainers save the base's config.json beside an adapter, so only the weights tell."""
    has_model = any(file.startswith("model") and ".safetensors" in file for file in files)
    return PEFT_CONFIG in files and not has_model


def not_a_model(name: str, config: Path) -> SlotwiseError:
    """For a PEFT folder or repo that was given as the model."""
    advice = f"Give its base as the model, and add --lora {name}"
    with suppress(OSError, ValueError):
        fields = msgspec.json.decode(config.read_bytes(), type=dict[str, object])
        if isinstance(base := fields.get("base_model_name_or_path"), str) and base:
            # QLoRA trains on a copy in bitsandbytes' format, which cannot be converted.
            plain = re.sub(r"(-unsloth)?-bnb-4bit$", "", base)
            advice = f"Give its base as the model: {plain} --lora {name}"
    return SlotwiseError(ErrorCode.BAD_MODEL, f"{name} is a LoRA adapter, not a model. {advice}")


def other_base(name: str, recorded: str, base: Header, cause: str) -> SlotwiseError:
    model = base.metadata.get("general.name") or base.paths[0].name
    made_for = recorded or "another model"
    return refusal(name, f"was made for {made_for}, and does not fit {model}: {cause}")


def refusal(name: str, complaint: str) -> SlotwiseError:
    return SlotwiseError(ErrorCode.BAD_MODEL, f"The adapter {name} {complaint}.")
