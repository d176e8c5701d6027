"""The name under which a server offers the model that it was started with."""

import hashlib
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

from slotwise.models.fingerprint import fingerprint
from slotwise.models.installed import Installed, find
from slotwise.models.shards import shard_paths, unsplit_stem
from slotwise_protocol.errors import SlotwiseError


def as_installed(name: str, path: Path) -> Installed:
    """`path` is what `name` resolved to. A file is known by its stem, a folder by its name."""
    content = fingerprint(path)
    with suppress(SlotwiseError):
        if (model := find(name)) and model.path == path:
            return replace(model, fingerprint=content)
    typed = Path(name).expanduser()
    stats = [shard.stat() for shard in shard_paths(path)]
    size_bytes = sum(stat.st_size for stat in stats)
    modified = datetime.fromtimestamp(max(stat.st_mtime for stat in stats), UTC)
    return Installed(
        name=typed.resolve().name if typed.is_dir() else unsplit_stem(path.name),
        path=path,
        size_bytes=size_bytes,
        modified=modified,
        digest=hashlib.sha256(content.encode()).hexdigest(),
        source="file",
        fingerprint=content,
    )
