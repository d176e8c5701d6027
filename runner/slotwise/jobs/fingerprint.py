"""Knows a model by its content, wherever the file lies."""

from hashlib import blake2b
from pathlib import Path

from slotwise.models.shards import shard_paths

_HEAD_BYTES = 16 << 20  # the metadata, with the vocabulary and the chat template
_SAMPLE_BYTES = 16 << 10
_SAMPLES = 1024


def fingerprint(path: Path) -> str:
    """Samples the weights, as reading them all can take minutes. Journals store the result."""
    digest = blake2b(digest_size=16)
    for part in shard_paths(path):
        size = part.stat().st_size
        digest.update(size.to_bytes(8))
        with part.open("rb") as file:
            digest.update(file.read(_HEAD_BYTES))
            for offset in range(_HEAD_BYTES, size, max(_SAMPLE_BYTES, size // _SAMPLES)):
                file.seek(offset)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()
