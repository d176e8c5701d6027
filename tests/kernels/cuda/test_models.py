"""Whole models on the GPU kernels, beside plain libllama."""

import subprocess
import sys
from array import array
from contextlib import closing

import numpy as np
import pytest

from slotwise.engine.core.step import Fork, Run, Trim
from slotwise.kernels.cuda.compiler import SHARED_BYTES
from slotwise.kernels.cuda.device import download
from slotwise.kernels.cuda.executor import Executor, Sizes, compute_bytes, pool_bytes, weights_bytes
from slotwise.kernels.graph import Unsupported
from slotwise.llama.context import Context
from slotwise.llama.cuda.source import ModelSource
from slotwise.llama.model import LlamaModel
from slotwise.llama.weights import Placement, Weights
from slotwise.placement.sizing import ContextSizes
from slotwise.settings import Settings
from tests import tiny_models
from tests.kernels.cuda.families import TAKEN
from tests.models.adapters import write_gguf_adapter
from tests.tiny_models import FFN_WIDTH, VOCABULARY, WIDTH

# The steps below fill the pool to its last cell, twice.
SIZES = Sizes(cells=64, slots=4, window=64, tokens=64, outputs=16)
TEXT = array("i", np.random.default_rng(0).integers(0, 256, 200).tolist())
# Operations, and then runs as slot, length and outputs. A slot is forked only at its end.
STEPS = [
    ([], [(0, 37, 1), (1, 5, 2)]),
    ([Fork(0, 2, 37)], [(0, 1, 1), (1, 1, 1), (2, 20, 3)]),
    # A preemption. The cells of the prefix stay with the other slot.
    ([Trim(0, 0)], [(1, 1, 1)]),
    # A shift computes a sequence again, in cells that others have used.
    ([Trim(2, 0), Fork(1, 0, 7)], [(0, 2, 1), (2, 54, 1), (3, 1, 1)]),
]


@pytest.fixture
def tiny(tiny_model, monkeypatch):
    monkeypatch.setattr(tiny_models, "FAMILIES", tiny_models.FAMILIES | TAKEN)
    return tiny_model


def gap(device, path, steps=STEPS, lora=None, kv_type="f16"):
    """The worst row's, from libllama's logits for the whole text, as a share of their spread."""
    settings = Settings(kernels="ggml", gpu_layers=0, threads=1, lora=lora)
    with closing(LlamaModel(path, settings)) as model:
        source = ModelSource(model, Settings(lora=lora, kv_type=kv_type))
        executor = Executor(device, program := source.program(), source, SIZES, half_copy=False)
        executor.prepare()
        planned = weights_bytes(program, False) + pool_bytes(program, *SIZES[:2])
        assert device.allocated_bytes == planned + compute_bytes(program, SIZES)
        texts, read, gaps = {slot: array("i") for slot in range(SIZES.slots)}, 0, []
        with closing(Context(model, ContextSizes(256, 1, 256, 1), "f32")) as context:
            for operations, shapes in steps:
                for each in operations:
                    source_slot, *_, length = each
                    texts[each[-2]] = texts[source_slot][:length]
                runs, expected = [], []
                for slot, length, outputs in shapes:
                    runs.append(Run(slot, len(texts[slot]), TEXT[read : read + length], outputs))
                    texts[slot], read = texts[slot] + runs[-1].tokens, read + length
                    whole = Run(0, 0, texts[slot], outputs)
                    expected += list(context.execute([Trim(0, 0)], [whole]).copy())
                executor.apply(operations)
                executor.forward(executor.send(runs))
                found = download(device, executor.logits[: len(expected)])
                gaps += list((found - expected).std(axis=1) / np.std(expected, axis=1))
    return np.max(gaps)


@pytest.mark.parametrize("family", TAKEN)
def test_a_family_gives_libllamas_logits(device, tiny, family):
    assert gap(device, tiny(family)) < 0.005


def test_cells_of_q8_0(device, tiny):
    assert 0.002 < gap(device, tiny("qwen3"), STEPS[:2], kv_type="q8_0") < 0.02


def test_an_adapter_is_applied(device, tiny, tmp_path):
    rng, tensors = np.random.default_rng(0), {}
    changed = {"blk.0.attn_q": WIDTH, "blk.0.attn_output": WIDTH, "blk.1.ffn_up": FFN_WIDTH}
    for name, rows in (changed | {"output": VOCABULARY}).items():
        tensors[f"{name}.weight.lora_a"] = rng.normal(0, 0.2, (4, WIDTH)).astype(np.float32)
        tensors[f"{name}.weight.lora_b"] = rng.normal(0, 0.2, (rows, 4)).astype(np.float16)
    adapter = write_gguf_adapter(tmp_path / "adapter.gguf", tensors)
    assert gap(device, tiny("llama"), STEPS[:1], lora=str(adapter)) < 0.005


def test_activations_beyond_the_range_of_f16(device, tmp_path, monkeypatch):
    def loud(model):
        norm = model.norm
        model.norm = lambda name, *width: (
            model.tensor(f"{name}.weight", np.full(WIDTH, 1e7))
            if name == "output_norm"
            else norm(name, *width)
        )
        TAKEN["llama"](model)

    monkeypatch.setitem(tiny_models.FAMILIES, "llama", loud)
    assert gap(device, tiny_models.write_tiny_model(tmp_path / "loud.gguf"), STEPS[:1]) < 0.005


@pytest.mark.parametrize("kv_type", ["f16", "q8_0"])
def test_a_nan_spoils_only_the_tokens_that_see_it(device, tiny, kv_type):
    class Damaged(ModelSource):
        def raw(self, name):
            data = super().raw(name).copy()
            if name == "token_embd.weight":
                data[0, 258] = 0xFF
            return data

    with closing(Weights(tiny("llama"), Placement(), dry=True)) as model:
        source = Damaged(model, Settings(kv_type=kv_type))
        executor = Executor(device, source.program(), source, SIZES, half_copy=False)
    executor.prepare()
    runs = [Run(0, 0, array("i", [1, 2, 258, 3]), 4), Run(1, 0, TEXT[:2], 1)]
    executor.forward(executor.send(runs))
    usable = np.isfinite(download(device, executor.logits[:5])).all(axis=1)
    assert usable.tolist() == [True, True, False, False, True]


@pytest.mark.parametrize(
    ("family", "kv_type", "reason"),
    [
        ("mamba", "f16", "do not know"),
        ("lfm2", "f16", "do not know"),
        ("deepseek2", "f16", "operation"),
        ("llama", "q4_0", "f16 or q8_0"),
    ],
)
def test_a_graph_with_anything_unknown_is_not_taken(tiny, family, kv_type, reason):
    with closing(Weights(tiny(family), Placement(), dry=True)) as model:
        source = ModelSource(model, Settings(kv_type=kv_type))
        with pytest.raises(Unsupported, match=reason):
            source.program()


@pytest.mark.parametrize("capability", SHARED_BYTES)
def test_kernels_compile_for_a_card_within_its_shared_memory(tiny, capability, monkeypatch):
    """Each card takes a part of the kinds of kernel, as all for all would take minutes."""
    models = {80: "gpt-oss", 86: "qwen35", 89: "qwen3", 90: "qwen3moe", 120: "mistral3"}
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    model = f"{tiny(models[capability])}:{'q8_0' if capability == 89 else 'f16'}"
    command = [sys.executable, "-m", "tests.kernels.cuda.compile_only", str(capability), model]
    done = subprocess.run(command, capture_output=True, text=True)
    assert not done.returncode, done.stderr[-2000:]
    assert 0 < int(done.stdout) <= SHARED_BYTES[capability]
