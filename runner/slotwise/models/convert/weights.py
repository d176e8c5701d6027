"""Reads safetensors a few rows at a time. The library's numpy reader has no bfloat16."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np
from numpy.typing import NDArray

from slotwise.models.convert.source import Source

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
CHUNK_VALUES = 1 << 20
MAX_HEADER_BYTES = 100_000_000

_DTYPES = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


class _HeaderEntry(msgspec.Struct):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    offset: int
    dtype: str
    shape: tuple[int, ...]

    @property
    def size_bytes(self) -> int:
        return math.prod(self.shape) * np.dtype(_DTYPES[self.dtype]).itemsize

    def chunks(self, row_multiple: int) -> Iterator[NDArray[np.float32]]:
        rows, row_values = self.shape[0], math.prod(self.shape[1:])
        step = max(1, CHUNK_VALUES // (row_values * row_multiple)) * row_multiple
        with self.path.open("rb") as file:
            file.seek(self.offset)
            for start in range(0, rows, step):
                raw = np.fromfile(file, _DTYPES[self.dtype], min(step, rows - start) * row_values)
                if self.dtype == "BF16":  # The upper half of a float32.
                    raw = (raw.astype(np.uint32) << 16).view(np.float32)
                yield raw.astype(np.float32, copy=False).reshape(-1, *self.shape[1:])


def weight_files(source: Source) -> list[str]:
    if source.has(SINGLE) or not source.has(INDEX):
        return [SINGLE]
    files = sorted(set(source.read(INDEX, _Index).weight_map.values()))
    if any(Path(file).name != file or not file.endswith(".safetensors") for file in files):
        raise source.unsupported(f"its {INDEX} points at files that are not safetensors beside it")
    return files


def read_weights(source: Source) -> dict[str, StoredTensor]:
    return {name: found for file in weight_files(source) for name, found in _tensors(source, file)}


def _tensors(source: Source, file: str) -> Iterator[tuple[str, StoredTensor]]:
    if not source.has(file):
        raise source.damaged(file, "is missing")
    path = source.folder / file
    with path.open("rb") as stream:
        prefix = stream.read(8)
        if prefix == b"version ":
            raise source.damaged(file, "is a git-lfs pointer, not the weights")
        header_bytes = int.from_bytes(prefix, "little")
        try:
            header = stream.read(header_bytes if header_bytes <= MAX_HEADER_BYTES else 0)
            fields = msgspec.json.decode(header, type=dict[str, object])
            fields.pop("__metadata__", None)
            listing = msgspec.convert(fields, dict[str, _HeaderEntry])
        except ValueError:
            raise source.damaged(file, "has no whole safetensors header") from None
    data_start, file_bytes = 8 + header_bytes, path.stat().st_size
    for name, listed in listing.items():
        if listed.dtype not in _DTYPES:
            raise source.unsupported(f"it stores {name} as {listed.dtype}")
        start, end = listed.data_offsets
        stored = StoredTensor(path, data_start + start, listed.dtype, listed.shape)
        if start < 0 or end - start != stored.size_bytes:
            raise source.damaged(file, f"gives {name} a size that does not match its shape")
        if data_start + end > file_bytes:
            raise source.damaged(file, "is cut off")
        yield name, stored
