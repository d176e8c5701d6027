"""What the threads of a kernel share: scratch memory, a barrier, and a counter of pieces of work.

ggml calls a custom operation once on each of its threads, and waits for all before the next node.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import POINTER, Structure, c_int32, c_int64, c_uint8, c_void_p
from typing import Any

from slotwise.kernels.cpu.vectors import (
    ADDRESS,
    INT32,
    VOID,
    Pointer,
    Value,
    Variable,
    as_long_as,
    call,
    ceil_div,
    function,
    select,
    when,
)
from slotwise.kernels.ggml import Tensor

MAX_THREADS = 512
LINE_BYTES = 64
# A thread that has waited this long gives way, in case it shares a core with the one it waits for.
_SPINS = 2000


class _CacheLine(Structure):
    """A number on a cache line of its own, so that writing it slows no other."""

    _fields_ = (("value", c_int64), ("padding", c_uint8 * (LINE_BYTES - 8)))


class Scratch(Structure):
    _fields_ = (("data", c_void_p), ("size", c_int64))


class Workspace(Structure):
    _fields_ = (
        ("arrived", _CacheLine),
        ("barriers_passed", _CacheLine),
        ("claims", _CacheLine),
        # For each thread, whether it is in a kernel now.
        ("busy", _CacheLine * MAX_THREADS),
        # Memory that lasts for one node.
        ("scratch", Scratch),
        # The last input that a product quantized, which the next product may share.
        ("inputs", Scratch),
        # Attention's schedules. A model with a sliding window alternates between two masks.
        ("schedules", Scratch * 2),
    )


class Team:
    def __init__(self, workspace: Pointer, thread: Value, threads: Value) -> None:
        self.workspace, self.thread, self.threads = workspace, thread, threads

    def share(self, count: Value) -> tuple[Value, Value]:
        """This thread's even part of a range."""
        return count * self.thread // self.threads, count * (self.thread + 1) // self.threads

    def claim(self, count: Value) -> Iterator[Value]:
        """Loops over pieces of work. Thread n starts on piece n, and the rest go to who is free.

        All threads must call it, and meet at a barrier before they call it again.
        """
        claims, piece = self.workspace.claims.field("value"), Variable(self.thread)
        for _ in as_long_as(lambda: piece < count):
            yield piece.now()
            piece.set(count)
            with when(count > self.threads):
                piece.set(self.threads + claims.fetch_add(1))
                # One claim follows each piece, so the last can leave the counter ready for reuse.
                with when(piece == self.threads + count - 1):
                    claims[0] = 0

    def wait_for_all(self) -> None:
        """A barrier. The last to arrive makes it ready for reuse, and lets the others go."""
        arrived = self.workspace.arrived.field("value")
        passed = self.workspace.barriers_passed.field("value")
        before, spins = passed.load_atomic(), Variable(0)
        with when(arrived.fetch_add(1) == self.threads - 1):
            arrived[0] = 0
            passed.fetch_add(1)
        for _ in as_long_as(lambda: passed.load_atomic() == before):
            call("llvm.x86.sse2.pause", VOID)
            spins.add(1)
            with when(spins > _SPINS):
                call("sched_yield", INT32)


@contextmanager
def kernel(module: Any, name: str) -> Iterator[tuple[Pointer, Team]]:
    """Records a custom operation. Gives the node that it computes, and its threads."""
    kinds = POINTER(Tensor), c_int32, c_int32, POINTER(Workspace)
    with function(module, name, *kinds) as (node, thread, threads, workspace):
        workspace.busy[thread].value = 1
        yield node, Team(workspace, thread, threads)
        workspace.busy[thread].value = 0


def whole_lines(size_bytes: Value) -> Value:
    return ceil_div(size_bytes, LINE_BYTES) * LINE_BYTES


def reserve(scratch: Pointer, size_bytes: Value) -> Value:
    """Grows scratch memory, between two graphs. False if there is none to be had."""
    with when(scratch.size < size_bytes):
        # With room to spare, as sizes creep up from step to step. Untouched pages cost nothing.
        size = whole_lines(select(size_bytes < 1 << 30, 2 * size_bytes, size_bytes))
        grown = Pointer(call("aligned_alloc", ADDRESS, LINE_BYTES, size))
        with when(grown.given):
            call("free", VOID, scratch.data)
            scratch.data, scratch.size = grown, size
    enough: Value = scratch.size >= size_bytes
    return enough
