"""The steps between an encoder's products, done while a row is in the cache.

    for each row:                                  threads share the rows
        add a bias and a residual
        normalize, then scale and shift            a layer norm
        GELU

Each step is optional. In ggml each is a node of its own, and a pass over all the rows.
"""

from collections.abc import Callable
from ctypes import POINTER, Structure, c_float, c_int32
from enum import IntFlag, auto
from math import pi, sqrt
from operator import add
from typing import Any

from slotwise.kernels import ggml
from slotwise.kernels.cpu.attention import LOG2_E
from slotwise.kernels.cpu.team import kernel
from slotwise.kernels.cpu.vectors import (
    FLOAT,
    Pointer,
    Value,
    Variable,
    exp2,
    fma,
    fold,
    intrinsic,
    loop,
    select,
    splat,
    when,
)

# A row's width must be a multiple of this.
ROW_STEP = 32


class Step(IntFlag):
    """In the order that they are done."""

    BIAS = auto()
    RESIDUAL = auto()
    NORM = auto()
    SCALE = auto()
    SHIFT = auto()
    GELU = auto()


# Those that have an operand: one row for all, or a row for each.
WITH_OPERAND = Step.BIAS, Step.RESIDUAL, Step.SCALE, Step.SHIFT


class RowSteps(Structure):
    """The `op_params` of a node that this kernel computes."""

    _fields_ = (
        ("custom", ggml.CustomParams),
        ("operands", POINTER(ggml.Tensor) * len(WITH_OPERAND)),
        ("steps", c_int32),
        ("epsilon", c_float),
    )


def record(module: Any) -> None:
    with kernel(module, "step_rows") as (node, team):
        for index in loop(*team.share(node.ne[1])):
            _step_row(node, index)


def _step_row(node: Pointer, index: Value) -> None:
    params, width = node.op_params.of(RowSteps), node.ne[0]
    source, target = Variable(ggml.row(node.src[0], index).address), ggml.row(node, index)

    def has(step: Step) -> Value:
        found: Value = params.steps & int(step) != 0
        return found

    def read(at: Value) -> Value:
        return Pointer(source, c_float).vector(at, ROW_STEP)

    def rewrite(change: Callable[[Value, Value], Value]) -> None:
        """`change` gets some of the row's numbers, and their place."""
        for at in loop(0, width, ROW_STEP):
            target.of(c_float)[at] = change(read(at), at)
        source.set(target.address)

    def combine(step: Step, how: Callable[[Value, Value], Value]) -> None:
        with when(has(step)):
            operand = params.operands[WITH_OPERAND.index(step)]
            row = ggml.row(operand, select(operand.ne[1] == 1, 0, index)).of(c_float)
            rewrite(lambda floats, at: how(floats, row.vector(at, ROW_STEP)))

    def mean_of(term: Callable[[Value], Value]) -> Value:
        total = Variable(splat(0.0, ROW_STEP))
        for at in loop(0, width, ROW_STEP):
            total.add(term(read(at)))
        mean: Value = fold(add, total)[0] / width.to(FLOAT)
        return mean

    combine(Step.BIAS, add)
    combine(Step.RESIDUAL, add)
    with when(has(Step.NORM)):
        mean = mean_of(lambda floats: floats)
        variance = mean_of(lambda floats: (floats - mean) * (floats - mean))
        inverse = 1.0 / intrinsic("sqrt", variance + params.epsilon)
        rewrite(lambda floats, _: (floats - mean) * inverse)
    combine(Step.SCALE, lambda floats, scales: floats * scales)
    combine(Step.SHIFT, add)
    with when(has(Step.GELU)):
        rewrite(lambda floats, _: _gelu(floats))


def _gelu(x: Value) -> Value:
    """ggml's form, x/2 * (1 + tanh(u)), which is x / (1 + exp(-2u))."""
    slope = -2 * sqrt(2 / pi) * LOG2_E
    power = x * fma(x * x, 0.044715 * slope, slope)
    return x / (1.0 + exp2(select(power > 60.0, 60.0, power)))
