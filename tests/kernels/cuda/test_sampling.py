"""The device's sampler against the host's, and against numpy. A card gets real sizes."""

import itertools
import os
from array import array

import numpy as np
import pytest

from slotwise.engine.backend import DRAWN, UNUSABLE, SamplingState, Scoring
from slotwise.engine.sampling import Sampler
from slotwise.kernels.cuda.compiler import variant_of
from slotwise.kernels.cuda.device import download, upload
from slotwise.kernels.cuda.sampling import DeviceSampler, sampler_bytes
from slotwise_protocol.request import Options

ENDS, SUPPRESSED = [2, 300], [5, 700]
SLOTS = 1024
OPEN = {"top_k": 0, "top_p": 1.0, "min_p": 0.0, "temperature": 1.0}

pytestmark = pytest.mark.parametrize(
    "vocabulary", [50_257, 128_256, 262_144] if os.environ.get("SLOTWISE_TEST_GPU") else [8_101]
)


class Bench:
    def __init__(self, device, logits):
        self.device, self.values = device, logits.astype(np.float32)
        self.logits = upload(device, self.values)
        self.last_tokens = upload(device, np.full(SLOTS, -7, np.int32))
        self.sampler = DeviceSampler(device, self.logits, self.last_tokens, ENDS, SUPPRESSED)

    def ask(self, rows, states, scorings=()):
        slots = np.arange(len(rows), dtype=np.int32) % SLOTS
        return self.sampler.ask(list(rows), slots, states, scorings)

    def draws(self, row, count, allowed=None, **options):
        states = [state(n // 2, [9] * (n % 2), allowed, **options) for n in range(count)]
        return self.ask([row] * count, states)().tokens

    def on_host(self, rows, states):
        sampler = Sampler(self.values.shape[1], ENDS, SUPPRESSED)
        return [UNUSABLE if t is None else t for t in sampler.sample(self.values[rows], states)]


def state(seed=0, output=(), allowed=None, prompt=(), **options):
    return SamplingState(Options(**options), seed, 0, list(prompt), list(output), allowed)


def mask(vocabulary, tokens):
    bits = np.zeros(-(-vocabulary // 32) * 32, bool)
    bits[tokens] = True
    return np.packbits(bits, bitorder="little").tobytes()


def normal(*shape):
    return np.random.default_rng(1).standard_normal(shape, np.float32)


def probabilities(logits, top_k, top_p, min_p, temperature):
    logits = logits.astype(np.float64)
    logits[SUPPRESSED] = -np.inf
    order = np.argsort(-logits, kind="stable")[: top_k or None]
    scores = logits[order] - logits.max()
    weights = np.exp(scores)
    kept = (weights >= min_p) & (weights.cumsum() - weights < top_p * weights.sum())
    kept[0] = True
    found = np.zeros(len(logits))
    found[order[kept]] = np.exp(scores[kept] / temperature)
    return found / found.sum()


def assert_follows(tokens, expected):
    """Chi-square, over groups of about equal mass: by likelihood, and by id."""
    assert expected[tokens].all()
    groups = min(32, len(tokens) // 8)
    for order in np.argsort(-expected, kind="stable"), np.arange(len(expected)):
        group = np.empty(len(order), int)
        group[order] = (expected[order].cumsum() - expected[order]) * groups
        wanted = np.bincount(group, expected * len(tokens), groups + 1)
        seen = np.bincount(group[tokens], minlength=groups + 1)
        assert ((seen - wanted) ** 2 / np.maximum(wanted, 1)).sum() < groups + 6 * (
            2 * groups
        ) ** 0.5


@pytest.mark.parametrize(
    ("spread", "options"),
    [
        (3, {"top_k": 40, "top_p": 0.95, "min_p": 0.05, "temperature": 0.8}),
        (0.1, {"top_k": 40, "top_p": 0.7}),
        (2, {"top_k": 3000, "temperature": 2.0}),
        (3, {"temperature": 0.6}),
        (1, {"top_p": 0.6, "temperature": 1.5}),
        (2, {"min_p": 0.02}),
    ],
)
def test_draws_follow_the_distribution(device, vocabulary, spread, options):
    options = OPEN | options
    bench = Bench(device, np.tile(normal(vocabulary) * spread, (64, 1)))
    expected = probabilities(bench.values[0], **options)
    count = 8000 if device.capability else 2 if options["top_k"] else 16
    tokens = bench.draws(3, count, **options)
    assert expected[tokens].all()
    if count >= 16:
        assert_follows(tokens, expected)
    states = [state(seed, **options) for seed in range(16)]
    assert expected[bench.on_host([0] * 16, states)].all()


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({"top_k": 2}, 2),
        ({"top_p": 0.5}, 2),
        ({"top_p": 0.0}, 1),
        ({"min_p": 0.7}, 2),
        ({"min_p": 1.0}, 1),
        # Top-p is a share of what top-k left, and min-p takes nothing from that.
        ({"top_k": 3, "top_p": 0.35}, 1),
        ({"top_p": 0.35, "min_p": 0.7}, 2),
    ],
)
def test_the_last_token_that_is_kept_is_the_hosts(device, vocabulary, options, kept):
    logits = np.full((1, vocabulary), -np.inf)
    tokens = [vocabulary - 1, 130, 131, 0, 4000]
    logits[0, tokens] = np.log([0.3, 0.25, 0.2, 0.15, 0.1])
    bench, options = Bench(device, logits), OPEN | options | {"temperature": 100.0}
    count = 200 if device.capability else 2 * kept
    found = bench.draws(0, count, **options)
    on_host = bench.on_host([0] * 50, [state(seed, **options) for seed in range(50)])
    assert set(found) == set(on_host) == set(tokens[:kept])


def test_the_lowest_ids_win_ties(device, vocabulary):
    logits = np.zeros((2, vocabulary))
    logits[0, ::2], logits[1, [4000, 4001, 8000]] = -0.0, 1
    bench, count = Bench(device, logits), 300 if device.capability else 1
    assert bench.ask([0, 1], [state(temperature=0), state(top_k=1)])().tokens == [0, 4000]
    for row, options, kept in [
        (0, {"top_k": 3}, {0, 1, 2}),
        (0, {"top_p": 2.5 / vocabulary}, {0, 1, 2}),
        (1, {"top_k": 2}, {4000, 4001}),
    ]:
        found = set(bench.draws(row, count, **OPEN | options))
        assert found == kept if device.capability else found <= kept


def test_edits_and_masks_pick_the_hosts_token_and_leave_the_logits(device, vocabulary):
    random = np.random.default_rng(2)
    logits = normal(4, vocabulary)
    logits[:, ENDS[1]], logits[:, SUPPRESSED] = 4.9, 9
    logits[3] -= 20
    bench = Bench(device, logits)
    shared = mask(vocabulary, [*ENDS, *SUPPRESSED, *range(1000, vocabulary, 2)])
    rows = random.integers(4, size=1500 if device.capability else 24).tolist()
    best = np.argsort(-logits)[:, :8]
    states = []
    for row in rows:
        options = {
            "ignore_eos": True,
            "logit_bias": {int(random.choice(best[row])): 1.5, vocabulary - 1: 4.0, 10**10: 1.0},
            "repeat_penalty": 1.3,
            "repeat_last_n": int(random.choice([-1, 0, 5])),
            "frequency_penalty": random.uniform(-0.5, 1),
            "presence_penalty": random.uniform(-0.5, 1),
        }
        options = {name: value for name, value in options.items() if random.random() < 0.5}
        own = mask(vocabulary, random.integers(vocabulary, size=9))
        allowed = [None, None, shared, own][random.integers(4)]
        output, prompt = (random.choice(best[row], random.integers(9)).tolist() for _ in "op")
        prompt = [*random.integers(vocabulary, size=600).tolist(), *prompt]
        states.append(state(0, output, allowed, prompt, temperature=0, **options))
    assert bench.ask(rows, states)().tokens == bench.on_host(rows, states)
    assert np.array_equal(download(device, bench.logits), bench.values)


@pytest.mark.parametrize("length", [0.2, 3])
def test_every_edited_logit_is_the_hosts_and_is_restored(device, vocabulary, length):
    random, count = np.random.default_rng(4), 64 if device.capability else 4
    logits = normal(count, vocabulary)
    logits[:, 11], logits[:, 12], logits[:, 13] = -0.0, -np.inf, np.nan
    kinds = itertools.cycle(
        [
            {"presence_penalty": 1.5},
            {"frequency_penalty": 0.25, "presence_penalty": -0.5},
            {"repeat_penalty": 1.1, "repeat_last_n": 1500},
            {"repeat_penalty": 0.7, "repeat_last_n": -1, "frequency_penalty": -1.0},
        ]
    )
    states = []
    for _ in range(count):
        # Some tokens recur very often, so that on a card many threads meet at them.
        output = (random.random(int(length * vocabulary)) ** 8 * vocabulary).astype(np.int32)
        bias = dict.fromkeys(random.integers(2000, size=1500).tolist(), 0.3)
        options = Options(temperature=0, logit_bias=bias, **next(kinds))
        prompt = array("i", random.integers(vocabulary, size=99).tolist())
        states.append(SamplingState(options, 0, 0, prompt, array("i", output.tobytes())))
    bench = Bench(device, logits)
    expected = bench.values.copy()
    Sampler(vocabulary, ENDS).sample(expected, states)
    found, capture = bench.values.copy(), device.capture

    def look_between(launches):
        capture(launches[:-1])()
        edited = download(device, bench.logits)
        np.copyto(found, edited, where=edited != bench.values)
        capture(launches[-1:])()

    device.capture = lambda launches: lambda: look_between(launches)
    bench.ask(range(count), states)()
    np.testing.assert_array_equal(found, expected)
    assert download(device, bench.logits).tobytes() == bench.values.tobytes()


def test_a_batch_with_penalties_takes_one_round(device, vocabulary, monkeypatch):
    bench, rounds = Bench(device, np.zeros((1024, vocabulary), np.float32)), []
    monkeypatch.setattr(device, "capture", lambda launches: lambda: rounds.append(launches))
    states = [state(0, range(900), presence_penalty=1.5, repeat_penalty=1.1)] * 1024
    bench.ask(range(1024), states)()
    # These have used no token, so they edit nothing and may share a row.
    bench.ask([0] * 128, [state(presence_penalty=1.5)] * 128)()
    assert len(rounds) == 2


def test_what_overflows_a_message_goes_in_the_next(device, vocabulary):
    count = 1024 if device.capability else 3
    bench = Bench(device, normal(count, vocabulary))
    every = list(range(vocabulary))
    masks = [mask(vocabulary, [1000 + n]) for n in range(count)]
    heavy = {"prompt": every, "repeat_penalty": 2.0, "repeat_last_n": -1, "presence_penalty": 1.0}
    states = [state(0, [], bits, top_k=1) for bits in masks]
    states[:2] = [state(0, every * 2, bits, top_k=1, **heavy) for bits in masks[:2]]
    scorings = [Scoring(2, every * 2, 1)] * (14 if device.capability else 3)
    tokens, scores = bench.ask(range(count), states, scorings)()
    assert tokens == list(range(1000, 1000 + len(masks)))
    assert all(np.array_equal(each.logprobs, scores[0].logprobs) for each in scores)
    assert np.exp(scores[2].logprobs[:-1]).sum() == pytest.approx(2, abs=1e-4)


@pytest.mark.parametrize("options", [{}, {"temperature": 0}, OPEN])
def test_unusable_rows_harm_no_other(device, vocabulary, options):
    logits = np.full((6, vocabulary), -50.0)
    logits[:, 77] = 0
    logits[0, -1], logits[1, 9], logits[2], logits[4:, SUPPRESSED[0]] = (
        np.nan,
        np.inf,
        -np.inf,
        np.nan,
    )
    bench = Bench(device, logits)
    masks = [None, None, None, mask(vocabulary, []), None, mask(vocabulary, [8, *SUPPRESSED])]
    states = [state(0, [], allowed, **options) for allowed in masks]
    tokens, scores = bench.ask(range(6), states, [Scoring(row, [DRAWN], 1) for row in range(3)])()
    assert tokens == [UNUSABLE] * 4 + [77, 8] == bench.on_host(list(range(6)), states)
    assert download(device, bench.last_tokens)[:7].tolist() == [0, 0, 0, 0, 77, 8, -7]
    assert all(np.isnan(each.logprobs).all() for each in scores)
    assert all(0 <= each.likeliest[0] < vocabulary for each in scores)


def test_scores_are_the_models_own(device, vocabulary):
    logits = normal(3, vocabulary) * 4
    logits[0, [5, 6, 7, 900, vocabulary - 1]] = 30
    logits[2, 3:] = -np.inf
    bench = Bench(device, logits)
    named = np.random.default_rng(3).integers(vocabulary, size=3000).tolist()
    scorings = [Scoring(0, [], 20), Scoring(1, [4, DRAWN, *named], 0), Scoring(2, [1, 8], 5)]
    biased = state(logit_bias={44: 100.0}, temperature=0)
    tokens, scores = bench.ask([0, 1], [state(temperature=0), biased], scorings)()
    assert tokens == [6, 44]
    for (row, asked, top), found in zip(scorings, scores, strict=True):
        line = logits[row].astype(np.float64)
        assert found.likeliest == np.argsort(-line, kind="stable")[:top].tolist()
        asked = [44 if token == DRAWN else token for token in asked] + found.likeliest
        expected = line[asked] - np.logaddexp.reduce(line)
        np.testing.assert_allclose(found.logprobs, expected, atol=1e-5)


def test_a_row_gets_the_same_bits_in_any_company(device, vocabulary):
    count = 300 if device.capability else 4
    logits = normal(count, vocabulary) * np.linspace(0.1, 4, count)[:, None]
    kinds = itertools.cycle([OPEN, OPEN | {"top_p": 0.9}, {}, OPEN | {"presence_penalty": 1.0}])
    states = [state(row, [row], **next(kinds)) for row in range(count)]
    scorings = [Scoring(row, [DRAWN, 3], 2) for row in range(count)]
    together = Bench(device, logits).ask(range(count), states, scorings)()
    moved, last = Bench(device, logits[::-1]), count - 1
    # All are in flight before any is read.
    waits = [
        moved.ask([last - row], [states[row]], [scorings[row]._replace(row=last - row)])
        for row in range(count)
    ]
    for wait, token, scores in zip(waits, *together, strict=True):
        (alone,), (its_scores,) = wait()
        assert (alone, its_scores.likeliest) == (token, scores.likeliest)
        assert its_scores.logprobs.tobytes() == scores.logprobs.tobytes()


def test_seed_choice_and_position_each_change_the_draw(device, vocabulary):
    bench = Bench(device, np.zeros((4, vocabulary)))
    keys = [(1, 0, []), (2, 0, []), (1, 1, []), (1, 0, [3]), (1, 0, [4])]
    states = [SamplingState(Options(**OPEN), seed, choice, [], out) for seed, choice, out in keys]
    tokens = bench.ask([0] * 5, states)().tokens
    assert len(set(tokens)) == 4 and tokens[3] == tokens[4]


def test_it_allocates_and_launches_what_it_says(device, vocabulary, monkeypatch):
    bench = Bench(device, normal(3, vocabulary))
    own = device.allocated_bytes - bench.logits.size_bytes - bench.last_tokens.size_bytes
    assert own == sampler_bytes(3, vocabulary)
    launched, capture = [], device.capture
    monkeypatch.setattr(device, "capture", lambda some: launched.extend(some) or capture(some))
    assert bench.ask([], [])() == ([], [])
    bench.ask([0, 1], [state(top_k=1, logit_bias={1: 1.0})] * 2, [Scoring(2, [1], 0)])()
    assert set(map(variant_of, launched)) == set(map(variant_of, bench.sampler.launches()))
