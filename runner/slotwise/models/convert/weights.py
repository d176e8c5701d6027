"""Reads safetensors a few rows at a time.

The library checks a file and lists its tensors. The values are read here, because its numpy reader
has no bfloat16, and takes memory for a whole tensor to give a few rows of it.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from slotwise.models.convert.source import INDEX, SINGLE, SourceFolder
from slotwise.models.convert.tensors import bare_name

CHUNK_VALUES = 1 << 20

# Old BERT checkpoints save the numbers of their positions, as I64.
_DTYPES = {"F32": "<f4", "F16": "<f2", "BF16": "<u2", "I64": "<i8"}


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    offset: int
    dtype: str
    shape: tuple[int, ...]

    @property
    def size_bytes(self) -> int:
        return math.prod(self.shape) * np.dtype(_DTYPES[self.dtype]).itemsize

    def rows(self, start: int, stop: int) -> "StoredTensor":
        offset = self.offset + self.size_bytes // self.shape[0] * start
        return replace(self, offset=offset, shape=(stop - start, *self.shape[1:]))

    def has_values_of(self, other: "StoredTensor") -> bool:
        if self == other or self.shape != other.shape:
            return self == other
        return all(map(np.array_equal, self.chunks(1), other.chunks(1)))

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


def weight_files(source: SourceFolder) -> list[str]:
    if source.has(SINGLE) or not source.has(INDEX):
        return [SINGLE]
    files = sorted(set(source.read(INDEX, _Index).weight_map.values()))
    if any(Path(file).name != file or not file.endswith(".safetensors") for file in files):
        raise source.unsupported(f"its {INDEX} points at files that are not safetensors beside it")
    return files


def read_weights(source: SourceFolder) -> dict[str, StoredTensor]:
    """The whole model, by bare names, with a tensor of its own for each matrix of each expert."""
    weights: dict[str, StoredTensor] = {}
    for file in weight_files(source):
        for name, stored in read_tensors(source, file).items():
            is_fused = name.endswith((".experts.gate_up_proj", ".experts.down_proj"))
            if is_fused and len(stored.shape) == 3:
                weights.update(_each_expert(bare_name(name), stored))
            else:
                weights[bare_name(name)] = stored
    return weights


def _each_expert(name: str, fused: StoredTensor) -> Iterator[tuple[str, StoredTensor]]:
    """transformers 5 can save a layer's experts as two tensors, with gate above up in one."""
    prefix, _, module = name.rpartition(".")
    modules = ("gate_proj", "up_proj") if module == "gate_up_proj" else (module,)
    experts, height, width = fused.shape
    matrix, step = replace(fused, shape=(experts * height, width)), height // len(modules)
    for expert in range(experts):
        for index, part in enumerate(modules):
            start = expert * height + index * step
            yield f"{prefix}.{expert}.{part}.weight", matrix.rows(start, start + step)


def read_tensors(source: SourceFolder, file: str) -> dict[str, StoredTensor]:
    if not source.has(file):
        raise source.damaged(file, "is missing")
    path = source.folder / file
    with path.open("rb") as stream:
        prefix = stream.read(8)
    if prefix == b"version ":
        raise source.damaged(file, "is a git-lfs pointer, not the weights")
    try:
        with safe_open(path, "numpy") as opened:
            listed = {name: opened.get_slice(name) for name in opened.offset_keys()}
    except SafetensorError as error:
        raise source.damaged(file, f"is cut off, or is not safetensors ({error})") from None
    # The library has checked that the tensors follow the header in this order, without gaps.
    offset = 8 + int.from_bytes(prefix, "little")
    tensors = {}
    for name, entry in listed.items():
        if entry.get_dtype() not in _DTYPES:
            raise source.unsupported(f"it stores {name} as {entry.get_dtype()}")
        tensors[name] = StoredTensor(path, offset, entry.get_dtype(), tuple(entry.get_shape()))
        offset += tensors[name].size_bytes
    return tensors
