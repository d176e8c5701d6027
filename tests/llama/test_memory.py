"""Plans against what libllama really allocates, and the proof that comes before Ready."""

import sys
from array import array
from collections import Counter
from contextlib import closing
from unittest.mock import patch

import llama_cpp
import numpy as np
import psutil
import pytest
from msgspec.structs import replace

from slotwise.engine.core.step import Run
from slotwise.llama import log
from slotwise.llama.backend import LlamaBackend
from slotwise.llama.context import Context
from slotwise.llama.model import LlamaModel
from slotwise.llama.planning import DryRun, plan_model
from slotwise.llama.proof import prove
from slotwise.placement import host
from slotwise.placement.sizing import ContextSizes
from slotwise.settings import RunnerSettings, Settings
from slotwise_protocol.messages import Embedded
from tests import tiny_models
from tests.engine.test_engine import Bench
from tests.hungry_runner import pretend_gpus
from tests.tiny_embedding_model import write_tiny_bert
from tests.tiny_models import FAMILIES

MIB = 1 << 20
# A GPU of the pretended size keeps this much free.
HEADROOM = 512 * MIB + 1024 * MIB // 50
HELLO = [Run(0, 0, array("i", list(b"hello")), 1)]


class Wide(tiny_models._Model):
    def add_token_list(self, tokens):
        super().add_token_list([*tokens, *map("w{}".format, range(len(tokens), 32_000))])

    def add_token_types(self, types):
        super().add_token_types([*types, *[types[0]] * (32_000 - len(types))])


def assert_as_planned(model, settings):
    backend = LlamaBackend(model, settings)
    (real,), (planned,) = backend.allocated(), model.plan.devices
    backend.embed([Run(0, 0, array("i", [7] * 512), 512)])
    with closing(backend.context), closing(backend.embedder.context) as embedder:
        embedder_bytes = (embedder.pool_buffers + embedder.compute_buffers).total()
    real = replace(real, compute_bytes=real.compute_bytes + embedder_bytes)
    for part in ("weights_bytes", "pool_bytes", "compute_bytes"):
        assert getattr(planned, part) == pytest.approx(getattr(real, part), rel=0.05)
        assert getattr(real, part) > 0.3 * MIB


@pytest.mark.parametrize("family", FAMILIES)
def test_planned_bytes_are_allocated_bytes(tiny_model, family):
    settings = Settings(kv_tokens=20_000, slots=100, threads=1, kv_type="f32", gpu_layers=0)
    with closing(LlamaModel(tiny_model(family), settings)) as model:
        assert_as_planned(model, settings)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lists a process's mappings")
def test_a_quantized_model_is_as_planned_and_resident_once(smollm):
    def file_bytes():
        return sum(m.rss for m in psutil.Process().memory_maps() if m.path == str(smollm.resolve()))

    settings, before = Settings(kv_tokens=1024, threads=1, gpu_layers=0), file_bytes()
    with closing(LlamaModel(smollm, settings)) as model:
        assert file_bytes() - before <= model.mapped_bytes + MIB
        assert_as_planned(model, settings)


def test_the_longest_input_to_embed_stays_within_the_plan(tmp_path):
    """libllama builds no logits when it pools. A row for each token would be 250 MiB here."""
    with patch.object(tiny_models, "VOCABULARY", 32_000), patch.object(tiny_models, "_Model", Wide):
        path = tiny_models.write_tiny_model(tmp_path / "wide.gguf")
    settings = Settings(kv_tokens=512, slots=1, threads=1, gpu_layers=0)
    with closing(LlamaModel(path, settings)) as model:
        bench, before = Bench(LlamaBackend(model, settings)), psutil.Process().memory_info().rss
        bench.embed(1, 2048)
        assert bench.drain(Embedded)[0].prompt_tokens == 2048
        grown_bytes = psutil.Process().memory_info().rss - before
        (real,), (planned,) = bench.backend.allocated(), model.plan.devices
        assert grown_bytes < planned.compute_bytes - real.compute_bytes + 16 * MIB < 50 * MIB


def test_an_embedding_model_is_planned_with_no_pool(tmp_path):
    plan = plan_model(write_tiny_bert(tmp_path / "bert.gguf"), Settings(kv_tokens=1 << 24))
    assert (plan.cells, plan.slots, plan.window) == (0, 0, 128)
    assert plan.devices[-1].compute_bytes > 0


def test_weights_that_others_have_mapped_are_not_free(tiny_model, monkeypatch):
    monkeypatch.setattr(host, "free_memory_bytes", lambda: 2000 * MIB)
    settings = RunnerSettings(others_bytes=1720 * MIB, gpu_layers=0)
    plan = plan_model(tiny_model(), settings)
    assert plan.devices[-1].free_bytes == 280 * MIB and 256 < plan.cells < 16_384


def test_buffers_are_charged_to_their_devices():
    log.Log()
    for name in ("CUDA0", "CUDA_Host", "CPU_Mapped", "AMX", "MTL0_Mapped", "MTL0"):
        log.record(2, f"load_tensors: {name:>12} model buffer size =     2.00 MiB\n".encode(), None)
    assert log.Log().buffers("model") == {"CUDA0": 2 * MIB, "CPU": 6 * MIB, "MTL0": 4 * MIB}


def test_a_split_model_with_experts_on_the_cpu_gives_the_same_logits(tiny_model, monkeypatch):
    settings = Settings(kv_tokens=256, slots=2, threads=1, kv_type="f32")

    def logits(model):
        with closing(LlamaBackend(model, settings).context) as context:
            return context.execute((), HELLO).copy()

    with closing(LlamaModel(tiny_model("deepseek2"), settings)) as model:
        expected = logits(model)
    pretend_gpus(monkeypatch.setattr, HEADROOM + 250_000, HEADROOM + 220_000)
    with closing(LlamaModel(tiny_model("deepseek2"), settings)) as model:
        assert ([gpu.layers for gpu in model.plan.gpus], model.plan.cpu_experts) == ([1, 2], [1])
        moved = {line[1] for line in model.log.find(r"tensor (\S+)\.weight .* overridden")}
        assert moved == {f"blk.1.ffn_{name}_exps" for name in ("gate", "up", "down")}
        assert np.abs(logits(model) - expected).max() < 1e-3


def test_a_split_that_needs_more_than_the_whole_did_is_planned_again(tiny_model, monkeypatch):
    def compute_bytes(self, sizes):
        split = [layers for _, layers in self.placement.split]
        return real(self, sizes) + Counter(CUDA0=100_000 * (split != [3]))

    real = DryRun.compute_bytes
    pretend_gpus(monkeypatch.setattr, HEADROOM + 300_000)
    assert plan_model(tiny_model(), Settings(kv_tokens=256)).gpu_layers == 2
    monkeypatch.setattr(DryRun, "compute_bytes", compute_bytes)
    (gpu,) = plan_model(tiny_model(), Settings(kv_tokens=256)).gpus
    assert (gpu.layers, gpu.compute_bytes) == (1, 100_000)


@pytest.mark.parametrize("all_on_gpu", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_proof_fills_the_pool_and_leaves_no_trace(tiny_model, monkeypatch, family, all_on_gpu):
    decode, batches = llama_cpp.llama_decode, []

    def watched(pointer, batch):
        code = decode(pointer, batch)
        batches.append((batch.n_tokens, len(context.save(0)) + len(context.save(1))))
        return code

    with (
        closing(LlamaModel(tiny_model(family), Settings())) as model,
        closing(Context(model, ContextSizes(4096, 9, 256, 1), "f16")) as context,
    ):
        expected = context.execute((), HELLO).copy()
        context.clear()
        monkeypatch.setattr(llama_cpp, "llama_decode", watched)
        prove(context, all_on_gpu)
        assert [tokens for tokens, _ in batches][-2:] == [9, 256]
        assert sum(tokens for tokens, _ in batches) <= 1 + 9 + 256
        # A saved sequence leaves out the cells that its sliding window has passed.
        assert batches[-1][1] >= context.cells_bytes * (0.5 if family == "gemma3" else 1)
        assert np.array_equal(context.execute((), HELLO), expected)


@pytest.mark.parametrize("sizes", [(256, 256, 256), (256, 1, 128), (512, 1, 512), (768, 256, 512)])
def test_the_proof_runs_in_the_smallest_pools(tiny_model, sizes):
    with (
        closing(LlamaModel(tiny_model(), Settings())) as model,
        closing(Context(model, ContextSizes(*sizes, 1), "f16")) as context,
    ):
        prove(context, all_on_gpu=True)
        assert np.isfinite(context.execute((), HELLO)).all()
