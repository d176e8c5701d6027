"""The recurrent kernels against ggml's own operations. A card gets Qwen3.5's sizes."""

import ctypes
from ctypes import c_int64, c_void_p

import numpy as np
import pytest

from slotwise.kernels.cuda.device import download, upload
from slotwise.kernels.cuda.recurrence import convolve, delta_rule
from slotwise.llama.native import call, ggml

SLOTS = 48


class Parameters(ctypes.Structure):
    _fields_ = (("size", ctypes.c_size_t), ("buffer", c_void_p), ("no_alloc", ctypes.c_bool))


def on_ggml(operation, arrays, *others):
    context = ggml("init", Parameters(256 << 20, None, False))
    tensors = []
    for array in map(np.ascontiguousarray, arrays):
        shape = (c_int64 * array.ndim)(*array.shape[::-1])
        tensors.append(ggml("new_tensor", context, 0, array.ndim, shape))
        ctypes.memmove(ggml("get_data", tensors[-1]), array.ctypes.data, array.nbytes)
    result, graph = ggml(operation, context, *tensors, *others), ggml("new_graph", context)
    call("build_forward_expand", graph, result, to=None)
    assert call("graph_compute_with_ctx", context, graph, 1, to=ctypes.c_int) == 0
    found = ctypes.string_at(ggml("get_data", result), ggml("nbytes", result).value)
    call("free", context, to=None)
    return np.frombuffer(found, np.float32)


def normal(random, *shape):
    return random.standard_normal(shape, np.float32)


class Convolution:
    def __init__(self, device, channels, taps):
        self.weights = normal(np.random.default_rng(0), channels, taps)
        self.on_device = upload(device, self.weights)
        self.state_shape, self.out_shape = (taps - 1, channels), (channels,)

    def inputs(self, random, length):
        return [normal(random, length, *self.out_shape)]

    def launches(self, runs, inputs, state, out):
        return convolve(runs, runs.shape[0], *inputs, self.on_device, state, out)

    def reference(self, inputs):
        padded = np.concatenate([np.zeros(self.state_shape, np.float32), inputs])
        return on_ggml("ssm_conv", [padded.T, self.weights]), padded[len(inputs) :]


class DeltaRule:
    def __init__(self, heads, key_heads, width):
        self.key_heads = key_heads
        self.state_shape, self.out_shape = (heads, width, width), (heads, width)

    def inputs(self, random, length):
        heads, width = self.out_shape
        q, k = normal(random, 2, length, self.key_heads, width)
        gate, beta = random.random((2, length, heads), np.float32)
        k /= np.linalg.norm(k, axis=2, keepdims=True)
        return [q, k, normal(random, length, heads, width), -(gate**4), beta]

    def launches(self, runs, inputs, state, out):
        return delta_rule(runs, runs.shape[0], *inputs, state, out)

    def reference(self, q, k, v, gate, beta):
        arrays = [q, k, v, gate[..., None], beta[..., None], np.zeros(self.state_shape, np.float32)]
        return np.split(on_ggml("gated_delta_net", arrays, c_int64(1)), [v.size])


@pytest.fixture(params=["convolution", "odd convolution", "delta rule", "odd delta rule"])
def layer(request, device):
    real = device.capability
    return {
        "convolution": lambda: Convolution(device, 8192 if real else 128, 4),
        "odd convolution": lambda: Convolution(device, 301, 2),
        "delta rule": lambda: DeltaRule(32, 16, 128) if real else DeltaRule(4, 2, 16),
        "odd delta rule": lambda: DeltaRule(6, 2, 16) if real else DeltaRule(1, 1, 64),
    }[request.param]()


def in_batches(device, layer, sequences, cuts, random):
    """Each sequence's outputs and last state, when each batch takes a row of `cuts` from them."""
    slots = random.permutation(SLOTS)[: len(sequences)]
    state = upload(device, np.full((SLOTS, *layer.state_shape), np.nan, np.float32))
    outputs, done = [[] for _ in sequences], np.zeros(len(sequences), int)
    for counts in np.array(cuts):
        # Padding lies among the runs, and a row of NaN before each of them.
        firsts, size = (counts + 1).cumsum() - counts, (counts + 1).sum()
        runs = np.zeros((len(counts) + (40 if device.capability else 1), 4), np.int32)
        runs[random.permutation(len(runs))[: len(counts)]] = np.c_[firsts, counts, slots, done]
        batch = [np.full((size, *each.shape[1:]), np.nan, np.float32) for each in sequences[0]]
        for sequence, first, count, start in zip(sequences, firsts, counts, done, strict=True):
            for array, values in zip(batch, sequence, strict=True):
                array[first : first + count] = values[start : start + count]
        out = upload(device, np.full((size, *layer.out_shape), np.nan, np.float32))
        inputs = [upload(device, array) for array in batch]
        device.run(layer.launches(upload(device, runs), inputs, state, out))
        found = download(device, out)
        for output, first, count in zip(outputs, firsts, counts, strict=True):
            output.append(found[first : first + count])
        done += counts
    states = download(device, state)
    assert np.isnan(np.delete(states, slots, 0)).all()
    return [(np.concatenate(out), states[slot]) for out, slot in zip(outputs, slots, strict=True)]


def test_sequences_get_ggmls_results_however_they_are_cut(device, layer):
    random = np.random.default_rng(1)
    long = 700 if device.capability else 35 if isinstance(layer, Convolution) else 4
    cuts = np.array([[1, 2, 0], [1, long, 0], [2, 1, 1]])
    if device.capability:
        cuts = np.c_[cuts, random.integers(1, 40, (3, 40))]
    sequences = [layer.inputs(random, length) for length in cuts.sum(0)]
    found = in_batches(device, layer, sequences, cuts, random)
    for sequence, results in zip(sequences, found, strict=True):
        for result, expected in zip(results, layer.reference(*sequence), strict=True):
            np.testing.assert_allclose(result.ravel(), expected.ravel(), atol=2e-5, equal_nan=False)

    # These kernels' tiles never change, so even the interpreter gives the same bits.
    lengths = cuts.sum(0)[:2]
    others = [[lengths], [[t < lengths[0], 1] for t in range(lengths[1])]]
    for other in others if device.capability else others[:1]:
        again = in_batches(device, layer, sequences[:2], np.array(other, int), random)
        for results, expected in zip(again, found[:2], strict=True):
            assert [each.tobytes() for each in results] == [each.tobytes() for each in expected]


def test_a_slot_may_lie_past_two_to_the_31_numbers(device):
    if device.capability != 90:
        pytest.skip("needs a card with 9 GiB to spare")
    layer, slot = DeltaRule(32, 16, 128), 4100
    state, out = (
        device.allocate(np.float32, slot + 1, 32, 128, 128),
        device.allocate("f4", 3, 32, 128),
    )
    sequence = layer.inputs(np.random.default_rng(2), 3)
    runs = upload(device, np.array([[0, 3, slot, 0]], np.int32))
    device.run(layer.launches(runs, [upload(device, each) for each in sequence], state, out))
    found = download(device, state[slot])
    device.free(state)
    np.testing.assert_allclose(found.ravel(), layer.reference(*sequence)[1], atol=2e-5)
