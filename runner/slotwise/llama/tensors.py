"""Reads rows of a model's tensors from its file, as floats."""

import math
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from slotwise.models.header import Header, TensorInfo, read_shard


class TensorRows:
    def __init__(self, shard: Path, tensor: TensorInfo) -> None:
        self.count, self._type = math.prod(tensor.shape[1:]), tensor.type
        data = np.memmap(shard, np.uint8, "r", tensor.offset, tensor.size_bytes)
        self.data: NDArray[np.uint8] = np.asarray(data).reshape(self.count, -1)

    @classmethod
    def find(cls, header: Header, name: str) -> Self | None:
        for path in header.paths:
            shard = header if len(header.paths) == 1 else read_shard(path)
            for tensor in shard.tensors:
                if tensor.name == name:
                    return cls(path, tensor)
        return None

    def read(self, indexes: ArrayLike) -> NDArray[np.float32]:
        # Not above, as it would slow the start of every other model.
        from gguf import GGMLQuantizationType, dequantize

        rows = self.data[np.asarray(indexes)]
        return np.ascontiguousarray(dequantize(rows, GGMLQuantizationType[self._type]), np.float32)
