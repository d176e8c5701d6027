"""Matrices and their products against numpy, on weights that the gguf package reads."""

import gguf
import numpy as np
import pytest

from slotwise.kernels.cuda.device import download, upload
from slotwise.kernels.cuda.experts import route, routing_bytes
from slotwise.kernels.cuda.matrices import TAKEN, Layout, add_half_copy, load_matrix, lookup
from slotwise.kernels.cuda.products import GLU_SCALE, Product
from slotwise.kernels.cuda.tiles import Tiles
from slotwise.kernels.formats import FORMATS
from slotwise.kernels.ggml import Half


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


def random_part(rng, format, experts, rows, columns, spread=0.05):
    """ggml's bytes, and the weights that they stand for."""
    kind = gguf.GGMLQuantizationType[format]
    if format in FORMATS:
        # The gguf package cannot make K-quants, and any bits will do but for the scales.
        block = FORMATS[format]
        count = experts * rows * columns // block.block_weights
        data = rng.integers(0, 256, (count, block.block_bytes), np.uint8)
        for name, of, _ in block.fields:
            if of is Half:
                at, most = getattr(block.block, name).offset, spread / block.block_weights
                data[:, at : at + 2] = rng.uniform(-most, most, (count, 1)).astype("f2").view("u1")
    else:
        data = gguf.quantize(rng.normal(0, spread, (experts, rows, columns)).astype("f"), kind)
    data = data.view(np.uint8).reshape(experts, rows, -1)
    return data, gguf.dequantize(data, kind).astype(np.float64)


def random_matrix(device, rng, format, rows, columns, experts=1, glu=None, spread=0.05):
    parts = [random_part(rng, format, experts, count, columns, spread) for count in rows]
    data, weights = zip(*parts, strict=True)
    layout = Layout(format, sum(rows), columns, experts, glu)
    return load_matrix(device, layout, data), np.concatenate(weights, axis=1)


def multiplied(device, matrix, inputs, scales, size, ids=None, launches=None):
    """The output for these tokens, in a batch whose other rows are NaN and must stay so."""
    layout, tokens = matrix.layout, len(inputs)

    def padded(values, filler=np.nan):
        rest = np.full((size - len(values), *values.shape[1:]), filler, values.dtype)
        return upload(device, np.concatenate([values, rest]))

    count, before, routing = upload(device, np.array([tokens], np.int32)), [], None
    if ids is not None:
        scratch = device.allocate(np.uint8, routing_bytes(layout.experts, ids.shape[1], size))
        before, routing = route(padded(ids, 1 << 20), count, layout.experts, size, scratch)
    shape = 0, layout.segments if ids is None else ids.shape[1], layout.outputs
    blank = np.zeros(shape, np.float16 if layout.glu else np.float32)

    def fresh():
        rows = scales if isinstance(scales, float) else padded(scales)
        return Product(matrix, padded(inputs), rows, padded(blank), count, routing)

    if launches is None:
        tiles = Tiles(device)
        tiles.choose([fresh()])
        device.write(count, np.array([tokens], np.int32))
        launches = tiles.launches
    product = fresh()
    device.run([*before, *launches(product)])
    out = download(device, product.out)
    assert np.isnan(out[tokens:]).all()
    return out[:tokens]


def gated(sums, glu):
    gate, up = np.split(sums, 2, axis=-1)
    if glu == "silu":
        return gate / (1 + np.exp(-gate)) * up / GLU_SCALE
    return (
        gate / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (gate + 0.044715 * gate**3))) * up / GLU_SCALE
    )


def assert_close(got, wanted):
    np.testing.assert_allclose(got, wanted, rtol=0, atol=2e-3 * np.abs(wanted).max())


def ragged_columns(format):
    return {1: 1072, 32: 1120, 256: 1280}[
        gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[format]][0]
    ]


@pytest.mark.parametrize("format", sorted(TAKEN))
def test_stacked_parts_of_ragged_sizes(device, format):
    rng, columns = np.random.default_rng(1), ragged_columns(format)
    matrix, weights = random_matrix(device, rng, format, (200, 3, 56), columns)
    assert device.allocated_bytes == matrix.layout.size_bytes
    inputs, scales = rng.normal(size=(5, columns)).astype("f2"), 2 ** np.arange(5, dtype="f")
    got = multiplied(device, matrix, inputs, scales, 16)
    assert got.shape[1] > 1
    assert_close(got.sum(1) / scales[:, None], inputs @ weights[0].T)


@pytest.mark.parametrize("format", sorted(TAKEN))
def test_lookups_and_the_half_copy_have_the_same_weights(device, format):
    rng, columns = np.random.default_rng(2), 256 if "K" in format else 96
    matrix, weights = random_matrix(device, rng, format, (259,), columns)
    ids, out = np.array([258, 0, 17, 17, 138, 1 << 30], np.int32), device.allocate("f", 6, columns)
    device.run([lookup(matrix, upload(device, ids), upload(device, np.int32([5])), out, 6)])
    got = download(device, out)
    assert_close(got[:5], weights[0, ids[:5]])
    assert not got[5].any()
    before = device.allocated_bytes
    add_half_copy(device, matrix)
    assert device.allocated_bytes - before == matrix.layout.half_bytes
    copy = download(device, matrix.halves).reshape(-1, columns)
    assert np.array_equal(copy[ids[:5]] * np.float32(matrix.gain), got[:5])


@pytest.mark.parametrize(("format", "glu"), [("Q8_0", "silu"), ("F16", "gelu")])
def test_gated_products(device, format, glu):
    rng = np.random.default_rng(3)
    matrix, weights = random_matrix(device, rng, format, (141, 141), 576, glu=glu)
    inputs = rng.normal(size=(70, 576)).astype("f2")
    got = multiplied(device, matrix, inputs, 0.5, 192)
    assert_close(got[:, 0], gated(0.5 * inputs @ weights[0].T, glu))


@pytest.mark.parametrize(("format", "glu", "tokens"), [("MXFP4", "silu", 1), ("Q4_0", None, 150)])
@pytest.mark.parametrize("shared", [True, False])
def test_mixtures_of_experts(device, format, glu, tokens, shared):
    rng, experts, used = np.random.default_rng(4), 6, 2
    matrix, weights = random_matrix(device, rng, format, (20, 20), 96, experts, glu)
    # One expert gets no token, and one gets more than a tile of them.
    odds = [0.1, 0, 0.6, 0.1, 0.1, 0.1]
    ids = np.int32([rng.choice(experts, used, False, odds) for _ in range(tokens)])
    shape = (tokens,) if shared else (tokens, used)
    inputs, scales = (
        rng.normal(size=(*shape, 96)).astype("f2"),
        rng.uniform(1, 2, shape).astype("f"),
    )
    got = multiplied(device, matrix, inputs, scales, tokens + 3, ids)
    wanted = (weights[ids] @ (inputs * scales[..., None]).reshape(tokens, -1, 96, 1))[..., 0]
    assert_close(got, gated(wanted, glu) if glu else wanted)


@pytest.mark.parametrize("format", ["F32", "BF16", "MXFP4"])
@pytest.mark.parametrize("spread", [1e-9, 1e7])
def test_weights_beyond_the_range_of_f16(device, format, spread):
    rng = np.random.default_rng(5)
    matrix, weights = random_matrix(device, rng, format, (8,), 32, spread=spread)
    inputs = rng.normal(size=(1, 32)).astype("f2")
    assert_close(multiplied(device, matrix, inputs, 1.0, 1)[:, 0], inputs @ weights[0].T)
