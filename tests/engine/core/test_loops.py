"""An answer that repeats itself is ended, and one that merely has a pattern is not."""

import random
from array import array

import pytest

from slotwise.engine.core.loops import CHECK_EVERY, LOOP_TOKENS, MAX_PERIOD, MIN_REPEATS
from slotwise.engine.core.sequence import Request, Sequence


def noise(count, seed=0):
    return random.Random(seed).choices(range(50_000), k=count)


def written(tokens, window=20_000, loop_tokens=LOOP_TOKENS, **fields):
    request = Request(
        id=0, prompt=array("i", [1]), window=window, loop_tokens=loop_tokens, **fields
    )
    sequence = Sequence(request)
    for token in tokens:
        if not sequence.finish_reason:
            sequence.append(token, stops=False)
    return sequence.finish_reason, len(sequence.output)


@pytest.mark.parametrize("period", [1, 2, 7, 64, 127, 128, 129, 300, 1000, MAX_PERIOD])
def test_a_loop_is_ended_soon_after_it_is_long_enough(period):
    length = max(LOOP_TOKENS, MIN_REPEATS * period)
    reason, count = written(noise(333, 1) + noise(period) * (2 * length // period))
    assert reason == "repetition" and 0 <= count - 333 - length < CHECK_EVERY


@pytest.mark.parametrize("unit", [[0], [0x01010101], [256, 1], [7] * 200 + noise(100)], ids=len)
def test_a_loop_is_found_whatever_its_own_pattern(unit):
    assert written(unit * (5000 // len(unit)))[0] == "repetition"


@pytest.mark.parametrize(
    "tokens",
    [
        [5] * (LOOP_TOKENS - 1) + noise(500),
        noise(900) * (MIN_REPEATS - 1) + noise(500, 1),
        [token for number in range(100) for token in (number, *noise(60))],
        [token for number in range(8) for token in (number + 10, *[0] * (LOOP_TOKENS - 1))],
    ],
    ids=["a short run", "a refrain", "numbered rows", "sparse rows"],
)
def test_a_pattern_is_no_loop(tokens):
    assert written(tokens) == (None, len(tokens))


def test_a_loop_is_seen_across_shifts():
    assert written([1, 2, 3] * 2000, window=100, max_tokens=6000, shift=True) == (
        "repetition",
        LOOP_TOKENS,
    )


def test_a_limit_that_ends_a_loop_names_the_loop():
    assert written([1, 2] * 300, window=500) == ("repetition", 499)
    assert written([1, 2] * 300, max_tokens=400) == ("repetition", 400)
    assert written(noise(400) + [1, 2] * 300, window=500) == ("length", 499)
    assert written([1, 2] * 3000, window=5000, loop_tokens=None) == ("length", 4999)
