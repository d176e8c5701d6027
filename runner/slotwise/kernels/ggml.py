"""ggml's structs, as the pinned llama-cpp-python has them. No other file knows their layout."""

from __future__ import annotations

from ctypes import (
    POINTER,
    Structure,
    c_bool,
    c_char,
    c_float,
    c_int32,
    c_int64,
    c_size_t,
    c_uint8,
    c_uint16,
    c_void_p,
)
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    # Memory planning reads these structs too, on machines that have no LLVM.
    from slotwise.kernels.cpu.vectors import Pointer, Value

F32, F16, Q4_0, Q8_0, I32, BF16 = 0, 1, 2, 8, 26, 30
# What a buffer is used for.
WEIGHTS = 1
# A custom operation with this many tasks runs on all the threads.
ALL_THREADS = -1
# Flags of a node. ggml skips one without the first, and has no use for the second.
COMPUTED, OFFERED = 16, 1 << 30
# The flag of a tensor that the host fills.
INPUT = 1


class Half(c_uint16):
    """A 16-bit float in memory."""


class Tensor(Structure):
    """`ne` counts the items along each dimension, the innermost first. `nb` has their strides."""


Tensor._fields_ = (
    ("type", c_int32),
    ("buffer", c_void_p),
    ("ne", c_int64 * 4),
    ("nb", c_int64 * 4),
    ("op", c_int32),
    ("op_params", c_int32 * 16),
    ("flags", c_int32),
    ("src", POINTER(Tensor) * 10),
    ("view_src", POINTER(Tensor)),
    ("view_offs", c_size_t),
    ("data", c_void_p),
    ("name", c_char * 64),
    # ggml leaves this at zero on plain CPU tensors, so the hook can keep a note in it.
    ("extra", c_void_p),
    ("padding", c_char * 8),
)


class BufferType(Structure):
    """The first of its functions."""

    _fields_ = (("name", c_void_p), ("allocate", c_void_p))


class Buffer(Structure):
    _fields_ = (
        ("earlier_functions", c_void_p * 9),
        ("clear", c_void_p),
        ("later_functions", c_void_p * 4),
        ("type", c_void_p),
        ("context", c_void_p),
        ("size", c_size_t),
    )


class Q8Block(Structure):
    _fields_ = (("d", Half), ("qs", c_uint8 * 32))


class Q4Block(Structure):
    _fields_ = (("d", Half), ("qs", c_uint8 * 16))


class InitParams(Structure):
    _fields_ = (("size", c_size_t), ("buffer", c_void_p), ("no_alloc", c_bool))


class CustomParams(Structure):
    """The start of a custom operation's `op_params`. The operation may use the rest."""

    _fields_ = (("function", c_void_p), ("tasks", c_int32), ("userdata", c_void_p))


class ProductParams(Structure):
    # A hint says that the weights are not to be read as they stand.
    _fields_ = (("precision", c_int32), ("hint", c_int32))


class NormParams(Structure):
    _fields_ = (("epsilon", c_float),)


class UnaryParams(Structure):
    _fields_ = (("function", c_int32),)


class AttentionParams(Structure):
    _fields_ = (("scale", c_float), ("alibi", c_float), ("softcap", c_float))


def fields(tensor: c_void_p) -> Tensor:
    return Tensor.from_address(tensor.value or 0)


def row(tensor: Pointer, *indexes: Value | int) -> Pointer:
    """The row at these indexes, along the second and later dimensions."""
    data: Pointer = tensor.data
    for dimension, index in enumerate(indexes, 1):
        data += index * tensor.nb[dimension]
    return data


def nth_row(tensor: Pointer, index: Value) -> Pointer:
    """Counts rows through all the dimensions."""
    above = index // tensor.ne[1]
    return row(tensor, index % tensor.ne[1], above % tensor.ne[2], above // tensor.ne[2])


def row_count(tensor: Pointer) -> Value:
    count: Value = tensor.ne[1] * tensor.ne[2] * tensor.ne[3]
    return count
