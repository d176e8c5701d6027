"""Reads Ollama's model store. Names are compared with its listing, never made into paths."""

import os
from pathlib import Path
from typing import Annotated

import msgspec

from slotwise_protocol.errors import ErrorCode, SlotwiseError

DEFAULT_STORES = ("~/.ollama/models", "/usr/share/ollama/.ollama/models")
_LAYER = "application/vnd.ollama.image."


class _Layer(msgspec.Struct, rename="camel"):
    media_type: str
    digest: Annotated[str, msgspec.Meta(pattern=r"^sha256[:-][0-9a-f]{64}\Z")]


class _Manifest(msgspec.Struct):
    layers: list[_Layer] | None = None


def manifests() -> dict[str, Path]:
    """Each model's manifest, by the name that `ollama list` shows."""
    chosen = os.environ.get("OLLAMA_MODELS")
    found: dict[str, Path] = {}
    for store in [chosen] if chosen else DEFAULT_STORES:
        try:
            paths = sorted(Path(store).expanduser().glob("manifests/*/*/*/[!.]*"))
        except PermissionError:
            continue  # The system service's store is closed to users outside its group.
        for path in paths:
            host, namespace, model, tag = path.parts[-4:]
            found.setdefault(_short(f"{host}/{namespace}/{model}:{tag}"), path)
    return found


def find_manifest(name: str) -> tuple[str, Path] | None:
    wanted = _short(name.lower() if ":" in name.rpartition("/")[2] else f"{name.lower()}:latest")
    for known, manifest in manifests().items():
        if known.lower() == wanted:
            return known, manifest
    return None


def blobs(name: str, manifest: Path, text: bytes) -> dict[str, Path]:
    """The files that a manifest's text lists, by their kind: model, params, system and so on."""
    layers = msgspec.json.decode(text, type=_Manifest).layers or []
    found = {
        layer.media_type.removeprefix(_LAYER): (
            manifest.parents[4].absolute() / "blobs" / layer.digest.replace(":", "-")
        )
        for layer in layers
    }
    if sum(layer.media_type == f"{_LAYER}adapter" for layer in layers) > 1:
        raise refusal(name, "has several LoRA adapters, and slotwise applies one. Merge the others")
    if "model" not in found:
        raise refusal(name, "has no GGUF weights here. Use a GGUF repo from Hugging Face")
    return found


def _short(name: str) -> str:
    return name.removeprefix("registry.ollama.ai/").removeprefix("library/")


def refusal(name: str, complaint: str) -> SlotwiseError:
    return SlotwiseError(ErrorCode.BAD_MODEL, f"Ollama's {name} {complaint}.")
