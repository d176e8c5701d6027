"""The plan for the GPU kernels, for a model of Llama-3-8B's sizes."""

import pytest

from slotwise.placement.machine import Gpu
from slotwise.placement.whole import Needs, choose
from slotwise.settings import RunnerSettings, Setback

MIB, GIB, CELL_BYTES = 1 << 20, 1 << 30, 128 << 10


def needs(slot_bytes=0):
    def other_bytes(choice):
        slots = choice.slots + choice.spare_slots
        by_slot = slot_bytes + MIB // 2 + 4 * choice.window
        return choice.cells * CELL_BYTES + slots * by_slot + choice.batch_tokens * MIB // 4

    return Needs(8 * GIB, 14 * GIB, CELL_BYTES, bool(slot_bytes), 131_072, other_bytes)


def chosen(gib, model=None, **settings):
    size = int(gib * GIB)
    return choose(model or needs(), Gpu("CUDA0", size, size), RunnerSettings(**settings))


def test_a_large_card_gets_everything():
    choice = chosen(80)
    assert (choice.slots, choice.batch_tokens, choice.half_copy) == (1024, 2048, True)
    assert choice.cells >= 1024 * 256


def test_the_copy_is_made_only_from_memory_to_spare():
    assert not chosen(48).half_copy
    assert not chosen(80, kv_tokens=32_768).half_copy
    assert not chosen(140, setbacks=(Setback(True, True),)).half_copy


@pytest.mark.parametrize("slot_bytes", [0, 50 * MIB])
def test_every_plan_fits_and_more_memory_never_takes_one_away(slot_bytes):
    model, found = needs(slot_bytes), []
    for gib in range(32, 400):
        if not (choice := chosen(gib / 4, model)):
            assert not found
            continue
        found.append(choice)
        copy = model.half_copy_bytes * choice.half_copy
        assert model.weights_bytes + copy + model.other_bytes(choice) <= gib * GIB / 4 - 512 * MIB
        assert choice.window <= choice.cells >= 8192
        assert choice.slots + choice.spare_slots <= choice.batch_tokens <= 2048
    assert chosen(11, model) and not chosen(9, model)


def test_flags_are_kept_or_the_model_is_left_to_ggml():
    choice = chosen(24, slots=3, kv_tokens=1000, ctx=500)
    assert (choice.slots, choice.cells, choice.window) == (3, 1024, 500)
    assert chosen(24, ctx=100_000).window == 100_000
    assert not chosen(24, ctx=131_072)


def test_running_out_of_memory_shrinks_the_plan():
    first = chosen(24)
    second = chosen(24, setbacks=(Setback(True, False),), live_window=first.window)
    assert second.cells < 0.6 * first.cells
