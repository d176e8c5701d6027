"""The scheduler's policies, one at a time, in the simulator's world."""

import random

import pytest

from slotwise.core.limits import Costs, Limits
from slotwise.core.shaping import PREFILL_SHARE
from tests.sim import world as world_module
from tests.sim.backend import draw
from tests.sim.world import World


@pytest.fixture(autouse=True)
def answers_never_stop(monkeypatch):
    monkeypatch.setattr(world_module, "draw", lambda *args: (draw(*args)[0], False))


def make_world(**fields):
    usual = {"cells": 1024, "slots": 8, "batch_tokens": 64, "costs": Costs(10, 0.001)}
    return World(Limits(**usual | fields, batch_outputs=16))


def text(seed, length):
    """Tokens that share no prefix with those of another seed."""
    return [100 + seed, *random.Random(seed).choices(range(100), k=length - 1)]


@pytest.mark.parametrize("forks", ["anywhere", "at its end"])
@pytest.mark.parametrize("question_tokens", [10, 150])
def test_a_cold_burst_prefills_its_document_once(forks, question_tokens):
    world = make_world(forks=forks, spare_slots=1)
    for question in range(20):
        world.submit(text(0, 300) + text(1 + question, question_tokens), max_tokens=1)
    world.drain()
    assert world.computed_tokens == 300 + 20 * question_tokens


def test_a_prefix_that_came_twice_gets_a_checkpoint():
    world = make_world(forks="at its end", spare_slots=1)
    for question in range(20):
        world.submit(text(0, 300) + text(1 + question, 10), max_tokens=1)
        while world.live:
            world.step()
    assert world.computed_tokens == 2 * 300 + 20 * 10


def test_the_next_turn_of_a_chat_goes_on_from_a_state():
    world = make_world(forks="at its end")
    (first,) = world.submit(text(0, 100), max_tokens=10)
    while world.live:
        world.step()
    world.submit([*first.tokens, *text(1, 20)], max_tokens=1)
    world.drain()
    assert world.computed_tokens == 130


@pytest.mark.parametrize("forks", ["anywhere", "at its end"])
@pytest.mark.parametrize("slots", [1, 3])
@pytest.mark.parametrize("length", [20, 200])
def test_choices_share_one_prefill_and_may_exceed_the_slots(forks, slots, length):
    spare_slots = int(forks == "at its end")
    world = make_world(forks=forks, slots=slots + spare_slots, spare_slots=spare_slots)
    world.submit(text(0, length), n=10, max_tokens=4)
    world.drain()
    assert len(world.finished) == 10
    assert world.computed_tokens == length - 1 + 10 * 4


def test_one_who_waits_for_a_prefix_holds_no_slot_and_lends_its_rank():
    world = make_world()
    (other,) = world.submit(text(1, 40), max_tokens=1)
    (owner,) = world.submit(text(0, 300), max_tokens=1)
    world.scheduler.plan()
    (urgent,) = world.submit([*text(0, 300), 7], max_tokens=1, priority=-1)
    plan = world.step()
    assert plan.sequences == (owner,)
    assert set(world.scheduler.pool.running) == {other, owner}
    assert world.scheduler.waiting == [urgent]


def test_eviction_takes_only_the_cells_that_it_needs():
    world = make_world(cells=256)
    world.submit(text(0, 200), max_tokens=1)
    while world.live:
        world.step()
    world.submit(text(1, 100), max_tokens=1)
    while world.live:
        world.step()
    before = world.computed_tokens
    world.submit(text(0, 200), max_tokens=1)
    world.drain()
    assert world.computed_tokens - before == 200 - (256 - 100)


def test_admission_does_not_reserve_max_tokens():
    world = make_world()
    for seed in range(8):
        world.submit(text(seed, 8), max_tokens=900)
    world.step()
    assert len(world.scheduler.pool.running) == 8


def test_the_last_in_the_order_is_preempted_and_keeps_its_place():
    world = make_world(cells=128)
    sequences = [world.submit(text(seed, 4), max_tokens=80)[0] for seed in range(4)]
    while not world.scheduler.preemptions:
        world.step()
    assert world.scheduler.waiting[0] is sequences[len(world.scheduler.pool.running)]
    world.drain()
    assert world.finished == sequences


def test_a_batch_is_all_decode_or_all_prefill_and_streams_keep_flowing():
    world = make_world(cells=1024, batch_tokens=512)
    (stream,) = world.submit(text(0, 4), max_tokens=200)
    world.step()
    (long,) = world.submit(text(1, 600), max_tokens=1)
    held_up_tokens = 0
    while not long.finish_reason:
        runs = (plan := world.step()).runs
        if stream in plan.sequences:
            assert {len(run.tokens) for run in runs} == {1}
            held_up_tokens = 0
        else:
            held_up_tokens += len(runs[0].tokens)
            assert held_up_tokens <= PREFILL_SHARE * 12


@pytest.mark.parametrize(("forward_pass", "together"), [(1, 1), (100, 3)])
def test_uneven_prompts_share_a_batch_only_where_that_is_cheaper(forward_pass, together):
    world = make_world(batch_tokens=512, costs=Costs(forward_pass, 0.001))
    for seed in range(3):
        world.submit(text(seed, 50 + seed), max_tokens=1)
    assert len(world.step().runs) == together


def test_a_shift_keeps_the_head_and_computes_the_tail_again():
    world = make_world()
    (sequence,) = world.submit(text(0, 30), window=40, keep=10, shift=True, max_tokens=11)
    world.drain()
    assert sequence.shifts == 1
    assert list(sequence.tokens) == text(0, 30)[:10] + text(0, 30)[25:] + list(sequence.output)
    assert world.computed_tokens == 39 + 15


def test_output_with_no_limit_ends_at_ten_windows():
    world = make_world()
    (sequence,) = world.submit([1], window=16, shift=True)
    world.drain()
    assert (len(sequence.output), sequence.finish_reason) == (160, "length")


def test_a_sequence_that_fails_every_decode_fails_alone():
    world = make_world()
    sequences = [world.submit(text(seed, 10), max_tokens=5)[0] for seed in range(8)]
    execute = world.backend.execute
    world.backend.execute = lambda plan, fault=None: execute(
        plan, "damaged" if sequences[5] in plan.sequences else None
    )
    world.drain()
    assert world.failed == [sequences[5]]
    assert len(world.finished) == 7
