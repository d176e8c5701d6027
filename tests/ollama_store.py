"""Builds a model store as Ollama lays it out."""

import hashlib
import json
from pathlib import Path


def _content(value):
    if isinstance(value, Path):
        return value.read_bytes()
    return (value if isinstance(value, str) else json.dumps(value)).encode()


def add_model(store, name, weights, **layers):
    """`layers` are `system` as text, `adapter` as a path, and the others as JSON values."""
    blobs = {kind: _content(value) for kind, value in ({"model": weights} | layers).items()}
    (store / "blobs").mkdir(parents=True, exist_ok=True)
    listed = []
    for kind, data in blobs.items():
        digest = hashlib.sha256(data).hexdigest()
        if not (blob := store / "blobs" / f"sha256-{digest}").exists():
            blob.write_bytes(data)
        media_type = f"application/vnd.ollama.image.{kind}"
        listed.append({"mediaType": media_type, "digest": f"sha256:{digest}"})
    manifest = store / "manifests/registry.ollama.ai/library" / name / "latest"
    manifest.parent.mkdir(parents=True)
    manifest.write_text(json.dumps({"layers": listed}))
