"""The steps between an encoder's products against numpy, alone and joined."""

from ctypes import c_float

import numpy as np
import pytest

from slotwise.kernels import ggml
from slotwise.kernels.cpu.graphs import Graph
from slotwise.kernels.cpu.runtime import Kernels
from slotwise.kernels.ggml import fields
from tests.kernels.cpu.rig import NAMES, library, rig

pytestmark = pytest.mark.parametrize("name", NAMES)
EPSILON = 0.01
STEPS = {
    "add": np.add,
    "mul": np.multiply,
    "norm": lambda x, _: (x - x.mean(1)[:, None]) / np.sqrt(x.var(1)[:, None] + EPSILON),
    "gelu": lambda x, _: x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))) / 2,
}


def node_of(graph, step, source, operand):
    others = {"norm": [c_float(EPSILON)], "gelu": []}.get(step)
    return graph.op(step, source, *[graph.tensor(ggml.F32, operand)] if others is None else others)


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("operand_rows", [1, 5])
def test_one_step(name, step, operand_rows):
    rng = np.random.default_rng(0)
    rows, operand = (rng.normal(1, 3, (count, 96)).astype("f") for count in (5, operand_rows))
    rows[0, :4] = -1e6, -12, 12, 1e6
    with rig(name, threads=3, encoder=True) as (graph, compute):
        got = compute(node_of(graph, step, graph.tensor(ggml.F32, rows), operand))
    np.testing.assert_allclose(got, STEPS[step](rows.astype("d"), operand), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("chain", "passes"),
    [
        ("add add norm mul add", 1),
        ("add gelu", 1),
        ("gelu norm add mul add add", 4),
        # One with a mark has rows of its own, so those before it must be left as they are.
        ("add add norm* mul add*", 3),
    ],
)
def test_steps_that_overwrite_their_rows_are_done_in_one_pass(name, chain, passes):
    rng, kernels = np.random.default_rng(1), Kernels(library(name), (), True, 2, encoder=True)
    wanted, runs, kept = rng.normal(size=(7, 64)).astype("f"), [], []
    with Graph() as graph:
        source = graph.tensor(ggml.F32, wanted)
        for at, step in enumerate(chain.split()):
            operand = rng.normal(size=(7 if at == 1 else 1, 64)).astype("f")
            node = node_of(graph, step.rstrip("*"), source, operand)
            if step.endswith("*"):
                kept.append((source, wanted))
            runs.append((node, graph.runner(node, threads=2)))
            if not step.endswith("*") and at:
                fields(node).data = fields(source).data
            source, wanted = node, STEPS[step.rstrip("*")](wanted, operand)
        assert all(kernels.show(node) for node, _ in runs)
        assert sum(bool(fields(node).flags & ggml.COMPUTED) for node, _ in runs) == passes
        runs[-1][1]()
        for node, rows in [*kept, (source, wanted)]:
            got = np.ctypeslib.as_array((c_float * 64 * 7).from_address(fields(node).data))
            np.testing.assert_allclose(got, rows, atol=1e-5)


def test_what_the_kernel_does_not_support_stays_with_ggml(name):
    def is_taken(shape, step="add", operand=(1, 64), encoder=True):
        with rig(name, encoder=encoder) as (graph, compute):
            rows = graph.tensor(ggml.F32, np.ones(shape, "f"))
            node = node_of(graph, step, rows, np.ones(operand, "f")) if operand else None
            return compute(node or graph.op(step, rows)) is not None

    assert is_taken((4, 64))
    assert not is_taken((4, 64), encoder=False)
    assert not is_taken((4, 48), "norm")
    assert not is_taken((2, 4, 64))
    assert not is_taken((4, 64), operand=(2, 64))
    assert not is_taken((4, 64), operand=(1, 32))
    assert not is_taken((4, 64), "silu", operand=None)
