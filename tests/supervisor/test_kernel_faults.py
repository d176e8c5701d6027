"""slotwise's own kernels fail, and ggml's take over."""

import asyncio

import pytest

import slotwise
from slotwise_protocol.request import Options, Text
from tests import kernel_fault_runner


@pytest.mark.parametrize(("sound_steps", "slots_at_first"), [(0, 2), (10, 8)])
async def test_no_request_is_lost_or_blamed(
    tiny_model, monkeypatch, caplog, sound_steps, slots_at_first
):
    kernel_fault_runner.use(monkeypatch, sound_steps)
    options = Options(max_tokens=40, ignore_eos=True, seed=1, n=3, logit_bias={97: 100, 98: 100})

    async def ask_all(model):
        calls = [model.supervisor.submit(Text(f"q{number}"), options) for number in range(6)]
        answers = await asyncio.gather(*(call.answer() for call in calls))
        assert not any(call.strikes for call in calls)
        return [[choice.tokens for choice in answer.choices] for answer in answers]

    async with slotwise.open(tiny_model(), threads=1, ctx=256, kv_type="f32") as model:
        assert model.info.slots == slots_at_first
        assert await ask_all(model) == await ask_all(model)
        assert (model.info.slots, model.info.pool) == (2, 512)
        assert model.restarts == bool(sound_steps)
    said = f"{kernel_fault_runner.FAULT}; starting again with ggml's kernels"
    assert caplog.text.count(said) == 1
