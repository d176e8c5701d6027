"""The file names of a split GGUF, by which libllama finds the other shards."""

import re
from pathlib import Path

_SUFFIX = re.compile(r"-\d{5}-of-(?!00000)(\d{5})\.gguf$")


def shard_names(name: str) -> list[str]:
    """All the shards, in order, given any one. A whole file is its own only shard."""
    match = _SUFFIX.search(name)
    if not match:
        return [name]
    stem, count = name[: match.start()], int(match[1])
    return [f"{stem}-{number:05}-of-{count:05}.gguf" for number in range(1, count + 1)]


def shard_paths(path: Path) -> list[Path]:
    return [path.with_name(name) for name in shard_names(path.name)]


def unsplit_stem(name: str) -> str:
    return _SUFFIX.sub("", name).removesuffix(".gguf")
