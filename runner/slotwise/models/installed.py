"""The models already on disk. Safe for a request's text: no paths, no network."""

import hashlib
from contextlib import suppress
from datetime import UTC, datetime

from slotwise.models import cache, ollama
from slotwise.models.names import parse_hub_name
from slotwise.models.shards import shard_paths
from slotwise.models.stored import Installed
from slotwise_protocol.errors import SlotwiseError

__all__ = ["Installed", "find", "installed"]


def installed() -> list[Installed]:
    """Newest first. Leaves out the Ollama models that `find` refuses."""
    models = [
        model
        for record in cache.all_records()
        for label in record.entries
        if (model := _pulled(record, label))
    ]
    for name, manifest in ollama.manifests().items():
        with suppress(SlotwiseError):
            models.append(ollama.read(name, manifest))
    return sorted(models, key=lambda model: (model.modified, model.name), reverse=True)


def find(name: str) -> Installed | None:
    """Raises BAD_MODEL for an Ollama model that is there but cannot be run as it is."""
    if hub_name := parse_hub_name(name):
        record = cache.read_record(hub_name.repo)
        if model := _pulled(record, record.labels.get(hub_name.tag, "")):
            return model
    return ollama.find(name)


def _pulled(record: cache.Record, label: str) -> Installed | None:
    if not (entry := record.entries.get(label)):
        return None
    try:
        stats = [shard.stat() for shard in shard_paths(entry.path)]
    except OSError:
        return None  # Removed from the cache since.
    name = f"{record.repo}:{label}"
    identity = f"{name} {entry.revision} {entry.converter_version}"
    return Installed(
        name=name,
        path=entry.path,
        size_bytes=sum(stat.st_size for stat in stats),
        modified=datetime.fromtimestamp(max(stat.st_mtime for stat in stats), UTC),
        digest=hashlib.sha256(identity.encode()).hexdigest(),
        source="hub",
    )
