"""A graph that libllama has built, copied out of ggml's structs."""

import struct
from dataclasses import dataclass
from typing import Any

# The graph is for a batch of this many tokens. It is a prime that no model has as a width, so
# it tells which dimension of a tensor counts tokens.
TOKENS = 251


class Unsupported(Exception):
    """The kernels cannot run this model. The message says why, in words for the user."""


@dataclass(frozen=True, slots=True, eq=False)
class Node:
    """`shape` has the innermost dimension first, as ggml has. `strides` are in bytes."""

    # With a unary or gated operation, its function instead, such as TANH or SWIGLU.
    op: str
    name: str
    type: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    sources: tuple["Node | None", ...]
    parameters: bytes
    # How many bytes a view starts into the tensor that holds its numbers.
    offset: int
    # Whether the host fills it for each batch.
    is_input: bool

    def source(self, index: int) -> "Node":
        found = self.sources[index]
        assert found
        return found

    def unpack(self, layout: str) -> tuple[Any, ...]:
        """Its parameters, read as `struct` would."""
        return struct.unpack_from("=" + layout, self.parameters)
