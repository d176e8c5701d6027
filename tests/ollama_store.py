"""Builds a model store as Ollama lays it out."""

import hashlib
import json


def add_model(store, name, weights, **layers):
    """`layers` are `system` as text, and `params` and `messages` as JSON values."""
    blobs = {"model": weights.read_bytes()} | {
        kind: (value if isinstance(value, str) else json.dumps(value)).encode()
        for kind, value in layers.items()
    }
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
