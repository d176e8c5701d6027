"""Builds a program's steps. Values wait in one row kernel until another kind of step needs them."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from slotwise.kernels.cuda import attention, experts, recurrence, values
from slotwise.kernels.cuda.attention import Attention, Heads
from slotwise.kernels.cuda.device import Launch
from slotwise.kernels.cuda.matrices import lookup
from slotwise.kernels.cuda.memory import Buffer, Constant, Field, Memory, Unit
from slotwise.kernels.cuda.products import GLU_SCALE, Product
from slotwise.kernels.cuda.program import Program, Stage, Step, Weight
from slotwise.kernels.cuda.rows import RowKernel
from slotwise.kernels.cuda.values import Value


class Inputs(NamedTuple):
    """A product's: F16, and what that is multiplied by."""

    halves: Buffer
    scales: Buffer | float


class Cells(NamedTuple):
    """One layer's keys or values. Only quantized ones have scales."""

    numbers: Buffer
    scales: Buffer | None


class Builder:
    def __init__(self, quantized_cells: bool) -> None:
        self.unit: Unit = "token"
        self._quantized_cells = quantized_cells
        self._body: list[Step] = []
        self._steps = self._body
        self._kernel = RowKernel()
        self._weights: dict[Weight, bool] = {}
        self._heads: set[Heads] = set()

    def begin_head(self, hidden: Value) -> Value:
        """Returns its rows for the outputs."""
        self._hidden = self._stored(hidden, np.float32, hidden.width)
        self._end_kernel()
        self._steps, self.unit = [], "output"
        return values.load_outputs(self._hidden)

    def finish(self, logits: Value) -> Program:
        buffer = self._stored(logits, np.float32, logits.width)
        self._end_kernel()
        return Program(self._body, self._hidden, self._steps, buffer, self._weights, self._heads)

    def embeddings(self, weight: Weight) -> Value:
        self._weights.setdefault(weight, False)
        out = Buffer(self.unit, np.float32, (weight.layout.columns,))
        self._add(
            [out],
            lambda s: [lookup(s.matrices[weight], s[Field("tokens")], s.count, s[out], s.size)],
        )
        return values.load(out, 1, weight.layout.columns)

    def inputs(self, value: Value, by_row: bool) -> Inputs:
        """With `by_row`, each row goes to one of the token's experts. If not, they are one row."""
        if value.buffer and value.buffer.dtype is np.float16:
            return Inputs(value.buffer, value.scale)
        rows = (value.rows,) if by_row else ()
        shape = (value.rows, value.width) if by_row else (value.rows * value.width,)
        found = Buffer(self.unit, np.float16, shape), Buffer(self.unit, np.float32, rows)
        values.store_scaled(self._kernel, *found, value)
        return Inputs(*found)

    def routing(self, ids: Value, count: int) -> Buffer:
        """Groups the tokens by the experts that `ids` chose for them, out of `count`."""
        chosen = self._stored(ids, np.int32, ids.width)
        scratch = Buffer(self.unit, np.uint8, (experts.routing_bytes(count, ids.width, 1),))

        def launches(stage: Stage) -> list[Launch]:
            found = experts.route(stage[chosen], stage.count, count, stage.size, stage[scratch])
            stage.routings[scratch] = found[1]
            return found[0]

        self._add([chosen, scratch], launches)
        return scratch

    def product(self, weight: Weight, inputs: Inputs, routing: Buffer | None, used: int) -> Value:
        self._weights[weight], layout = True, weight.layout
        rows, width = used if routing else layout.segments, layout.outputs
        if layout.glu:
            out = Buffer(self.unit, np.float16, (used, width) if routing else (width,))
        else:
            out = Buffer(self.unit, np.float32, (rows, width))

        def launches(stage: Stage) -> list[Product]:
            halves, scales = (each if isinstance(each, float) else stage[each] for each in inputs)
            assert not isinstance(halves, float)
            routed = stage.routings[routing] if routing else None
            return [
                Product(stage.matrices[weight], halves, scales, stage[out], stage.count, routed)
            ]

        self._add([each for each in (*inputs, routing, out) if isinstance(each, Buffer)], launches)
        found = values.load(out, rows, width, GLU_SCALE if layout.glu else 1.0)
        if routing or rows == 1:
            return found
        segments = (values.view(found, 1, width, row * width, (0, 1)) for row in range(rows))
        return values.apply(" + ".join(["{}"] * rows), *segments)

    def cells(self, keys: Value, vals: Value) -> tuple[Cells, Cells]:
        """Stores each token's keys and values in its cell.

        A value that is not finite would spoil even the tokens that give it no weight. So it becomes
        0, and its key NaN, which spoils just those that see it.
        """
        harm = values.reduce("sum", values.apply("{0}.to(tl.float16).to(tl.float32) * 0", vals))
        harmless = values.apply("tl.where({1} == 0, {0}, 0.0)", vals, harm)
        return self._cells(values.apply("{0} + {1}", keys, harm)), self._cells(harmless)

    def attend(
        self, layer: Attention, query: Value, keys: Cells, vals: Cells, sinks: Constant | None
    ) -> Value:
        heads, width = query.rows, query.width
        self._heads.add(layer.heads)
        # Keys that were mixed give the same scores with queries that are.
        query = values.mixed(query) if keys.scales else query
        out = Buffer(self.unit, np.float16, (heads * width,))
        memory = self._stored(query, np.float16, heads, width), *keys, *vals, sinks, out

        def launches(stage: Stage) -> list[Launch]:
            arrays = tuple(stage[each] if each else None for each in memory)
            work = stage.work[layer.heads]
            return attention.launches(stage.device, layer, work, arrays, stage.size)

        self._add([each for each in memory if each], launches)
        found = values.load(out, heads, width)
        return values.mixed(found) if vals.scales else found

    def convolve(self, inputs: Value, weights: Constant) -> Value:
        channels, taps = inputs.width, weights.size // inputs.width
        state = Buffer("slot", np.float32, (taps - 1, channels))
        source = self._stored(inputs, np.float32, channels)
        out = Buffer(self.unit, np.float32, (channels,))

        def launches(stage: Stage) -> list[Launch]:
            rows = stage[source].view(np.float32, stage.size, channels)
            arrays = rows, stage[weights].view(np.float32, channels, taps), stage[state], stage[out]
            return recurrence.convolve(stage.runs, stage.runs.shape[0], *arrays)

        self._add([source, weights, state, out], launches)
        return values.load(out, 1, channels)

    def delta_rule(self, query: Value, key: Value, value: Value, gate: Value, beta: Value) -> Value:
        heads, width = value.rows, value.width
        memory = [self._stored(v, np.float32, v.rows, v.width) for v in (query, key, value)]
        memory += [self._stored(each, np.float32, heads) for each in (gate, beta)]
        out = Buffer(self.unit, np.float32, (heads, width))
        memory += Buffer("slot", np.float32, (heads, width, width)), out

        def launches(stage: Stage) -> list[Launch]:
            arrays = (stage[each] for each in memory)
            return recurrence.delta_rule(stage.runs, stage.runs.shape[0], *arrays)

        self._add(memory, launches)
        return values.load(out, heads, width)

    def _cells(self, value: Value) -> Cells:
        if not self._quantized_cells:
            halves = Buffer("cell", np.float16, (value.rows, value.width))
            values.store(self._kernel, halves, value)
            return Cells(halves, None)
        groups = value.width // math.gcd(values.QUANT_GROUP, value.width)
        quants = Buffer("cell", np.int8, (value.rows, value.width))
        scales = Buffer("cell", np.float16, (value.rows, groups))
        values.store_quantized(self._kernel, quants, scales, values.mixed(value))
        return Cells(quants, scales)

    def _stored(self, value: Value, dtype: type[np.generic], *shape: int) -> Buffer:
        found = value.buffer
        if found and found.dtype is dtype and found.shape in (shape, (1, *shape)):
            return found
        buffer = Buffer(self.unit, dtype, shape)
        values.store(self._kernel, buffer, value)
        return buffer

    def _add(
        self, memory: Sequence[Memory], launches: Callable[[Stage], Iterable[Launch | Product]]
    ) -> None:
        self._end_kernel()
        self._steps.append(Step(memory, launches))

    def _end_kernel(self) -> None:
        if self._kernel.memory:
            # Its list of memory may still grow, as a later kernel asks it to keep a value.
            self._steps.append(Step(self._kernel.memory, partial(_row_launches, self._kernel)))
            self._kernel = RowKernel()


def _row_launches(kernel: RowKernel, stage: Stage) -> list[Launch]:
    # The interpreter's time goes by the number of programs.
    tokens = 1 if stage.device.capability else 16
    arguments = stage.count, *(stage[each] for each in kernel.memory), tokens
    grid = -(-stage.size // tokens), kernel.parts
    return [Launch(kernel.compiled(), grid, arguments, kernel.warps)]
