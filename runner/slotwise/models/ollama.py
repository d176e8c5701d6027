"""Reads Ollama's model store. Names are compared with its listing, never made into paths."""

import hashlib
import os
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any

import msgspec

from slotwise.models.stored import Installed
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


def find(name: str) -> Installed | None:
    wanted = _short(name.lower() if ":" in name.rpartition("/")[2] else f"{name.lower()}:latest")
    for known, manifest in manifests().items():
        if known.lower() == wanted:
            return read(known, manifest)
    return None


def read(name: str, manifest: Path) -> Installed:
    try:
        return _read(name, manifest)
    except (OSError, ValueError) as error:
        raise _refusal(name, f"cannot be read ({error}). Run `ollama pull {name}`") from None


def _read(name: str, manifest: Path) -> Installed:
    text = manifest.read_bytes()
    blobs = {
        layer.media_type.removeprefix(_LAYER): (
            manifest.parents[4].absolute() / "blobs" / layer.digest.replace(":", "-")
        )
        for layer in msgspec.json.decode(text, type=_Manifest).layers or []
    }
    if "adapter" in blobs:
        raise _refusal(
            name, "has a LoRA adapter, which slotwise cannot apply. Use a GGUF with it merged in"
        )
    if "model" not in blobs:
        raise _refusal(name, "has no GGUF weights here. Use a GGUF repo from Hugging Face")

    def content(layer: str, default: bytes) -> bytes:
        return blobs[layer].read_bytes() if layer in blobs else default

    return Installed(
        name=name,
        path=blobs["model"],
        size_bytes=blobs["model"].stat().st_size,
        modified=datetime.fromtimestamp(manifest.stat().st_mtime, UTC),
        digest=hashlib.sha256(text).hexdigest(),  # As Ollama reports it.
        source="ollama",
        parameters=msgspec.json.decode(content("params", b"{}"), type=dict[str, Any]),
        system=content("system", b"").decode() or None,
        messages=msgspec.json.decode(content("messages", b"[]"), type=list[dict[str, Any]]),
        template=content("template", b"").decode(errors="replace") or None,
    )


def _short(name: str) -> str:
    return name.removeprefix("registry.ollama.ai/").removeprefix("library/")


def _refusal(name: str, complaint: str) -> SlotwiseError:
    return SlotwiseError(ErrorCode.BAD_MODEL, f"Ollama's {name} {complaint}.")
