"""A runner that runs out of memory comes back with a smaller plan. One that is killed does not."""

import os
import signal

import pytest

import slotwise
from slotwise import SlotwiseError
from slotwise.placement import host
from slotwise.placement.shortage import out_of_memory, tells_of_shortage
from slotwise.supervisor.process import MemoryWatch
from slotwise_protocol.request import Text
from tests import hungry_runner
from tests.waiting import until

SAY_A = {"logit_bias": {65: 100}, "max_tokens": 20}


async def test_the_proof_finds_a_gpu_short_before_ready(tiny_model, monkeypatch, caplog):
    hungry_runner.use(monkeypatch, tokens=300, batch_tokens=256, gpu=True)
    async with slotwise.open(tiny_model(), threads=1, kv_tokens=2048) as model:
        assert model.info.shrunk == ["the micro-batch from 512 to 256 tokens"]
        assert (model.info.batch_tokens, model.info.gpu_layers) == (256, 3)
        assert (await model.generate(Text("x" * 600), **SAY_A)).text == "A" * 20
        assert model.restarts == 0
    assert "out of memory: CUDA error: out of memory; starting again" in caplog.text


async def test_a_smaller_pool_replays_what_fits(tiny_model, monkeypatch):
    hungry_runner.use(monkeypatch, tokens=3, cells=16_384)
    async with (
        slotwise.open(tiny_model(context=32_768), threads=1, slots=200, gpu_layers=0) as model,
        model.stream(Text("x"), ignore_eos=True, max_tokens=30_000) as wide,
    ):
        await anext(wide)
        assert (await model.generate(Text("x" * 99), **SAY_A)).text == "A" * 20
        info = model.supervisor.info
        assert (model.restarts, info.slots, info.window) == (2, 200, 16_384)
        assert model.supervisor.last_error.exit.short_of == "host"
        assert "the pool from 32,768 to 16,384 cells" in info.warnings[-1]
        made = wide.completion_tokens
        await until(lambda: wide.completion_tokens > made)


async def test_flags_that_leave_nothing_to_give_up_end_the_load(tiny_model, monkeypatch):
    hungry_runner.use(monkeypatch, cells=0)
    with pytest.raises(SlotwiseError, match="smallest plan within --kv-tokens 256, --slots 256"):
        async with slotwise.open(tiny_model(), threads=1, kv_tokens=256, slots=256, gpu_layers=0):
            pass


async def test_only_the_kernels_kill_shrinks_the_plan(tiny_model, monkeypatch):
    monkeypatch.setattr(host, "oom_kills", lambda: kills)
    kills = 0
    async with slotwise.open(tiny_model(), threads=1, kv_tokens=1024) as model:
        for batch_tokens in (512, 256):
            os.kill(model.pid, signal.SIGKILL)
            assert (await model.generate(Text("x"), **SAY_A)).text == "A" * 20
            assert model.supervisor.info.batch_tokens == batch_tokens
            kills = 1


def test_old_signs_of_a_shortage_do_not_count(monkeypatch):
    monkeypatch.setattr(host, "oom_kills", lambda: 0)
    watch = MemoryWatch()
    watch.read(b"cudaMalloc failed: out of memory\nfailed to allocate graph\n")
    assert watch.cause(-signal.SIGABRT) == "cudaMalloc failed: out of memory"
    assert watch.cause(-signal.SIGKILL) is None
    monkeypatch.setattr(host, "oom_kills", lambda: 1)
    for _ in range(5):
        watch.beat()
    assert watch.cause(-signal.SIGABRT) is watch.cause(-signal.SIGKILL) is None


@pytest.mark.parametrize(
    ("line", "on_gpu"),
    [
        ("allocating 512.00 MiB on device 1: cudaMalloc failed: out of memory", True),
        ("CUDA error: the resource allocation failed", True),
        ("error: Insufficient Memory (00000008:kIOGPUCommandBufferCallbackErrorOutOfMemory)", True),
        ("what():  vk::Device::allocateMemory: ErrorOutOfDeviceMemory", True),
        ("failed to allocate CUDA_Host buffer of size 9", False),
        ("terminate called after throwing an instance of 'std::bad_alloc'", False),
        ("WARNING: failed to allocate 9.00 MB of pinned memory", None),
        ("CUDA error: an illegal memory access was encountered", None),
    ],
)
def test_each_back_ends_words_are_known(line, on_gpu):
    assert (
        out_of_memory(line).exit.short_of == "gpu" if tells_of_shortage(line) else None
    ) is on_gpu
