import ctypes
import dataclasses
import tracemalloc
from array import array

import llama_cpp
import numpy as np
import pytest

from slotwise.engine import sampling
from slotwise.engine.backend import SamplingState
from slotwise.engine.sampling import Sampler
from slotwise_protocol.request import Options

pytestmark = pytest.mark.filterwarnings("error")

UNFILTERED = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}
# One setting for each way through the sampler.
ROUTES = [{"temperature": 0}, {}, {"top_k": 0}, {"top_k": 0, "top_p": 1}, UNFILTERED]
ALMOST_ONE = 1 - 2**-53


def row(seed=0, choice=0, prompt=(), output=(), **options):
    return SamplingState(
        Options.checked(**options), seed, choice, array("i", prompt), array("i", output)
    )


def sample(logits, rows, end_tokens=(), suppressed=()):
    """Takes a line of logits for each row, or one line for them all."""
    vocabulary = np.shape(logits)[-1]
    logits = np.array(np.broadcast_to(logits, (len(rows), vocabulary)), np.float32, order="C")
    return Sampler(vocabulary, end_tokens, suppressed).sample(logits, rows)


def draws(logits, template, count, **bans):
    return sample(
        logits, [dataclasses.replace(template, seed=seed) for seed in range(count)], **bans
    )


@pytest.fixture
def sweep(monkeypatch):
    """Draws with the given numbers in place of random ones, which leaves no sampling noise."""

    def run(logits, template, uniforms, **bans):
        monkeypatch.setattr("slotwise.engine.sampling._uniform", lambda row: uniforms[row.seed])
        return draws(logits, template, len(uniforms), **bans)

    return run


def random_row(rng, logits):
    def pick(*values):
        return values[rng.integers(len(values))]

    likely = np.argsort(logits)[-30:]
    return row(
        seed=int(rng.integers(-1000, 1000)),
        prompt=rng.choice(likely, rng.integers(1, 20)),
        output=rng.choice(likely, rng.integers(0, 20)),
        temperature=pick(0, 0.3, 0.8, 1, 1.5, 5),
        top_k=pick(0, 0, 0, 2, 7, 40, 40, 200, 100_000),
        top_p=pick(0.3, 0.8, 0.95, 1, 1),
        min_p=pick(0, 0, 0.01, 0.05, 0.3),
        repeat_penalty=pick(1, 0.7, 1.3),
        repeat_last_n=pick(-1, 0, 4, 16, 64),
        frequency_penalty=pick(0, 0.6, -0.3),
        presence_penalty=pick(0, 1.1, -0.5),
        logit_bias={int(token): rng.uniform(-3, 3) for token in rng.choice(likely, pick(0, 5))},
    )


def llama_probabilities(logits, row):
    """What llama.cpp's own samplers make of the row."""
    options, size = row.options, len(logits)
    data = np.zeros(size, [("id", np.int32), ("logit", np.float32), ("p", np.float32)])
    data["id"], data["logit"] = np.arange(size), logits
    pointer = data.ctypes.data_as(llama_cpp.llama_token_data_p)
    candidates = llama_cpp.llama_token_data_array(pointer, size, -1, False)

    def apply(sampler, history=()):
        for token in history:
            llama_cpp.llama_sampler_accept(sampler, token)
        llama_cpp.llama_sampler_apply(sampler, ctypes.byref(candidates))
        llama_cpp.llama_sampler_free(sampler)

    biases = (llama_cpp.llama_logit_bias * len(options.logit_bias))(*options.logit_bias.items())
    apply(llama_cpp.llama_sampler_init_logit_bias(size, len(biases), biases))
    # Two samplers, as our penalties look at two different histories.
    penalties = llama_cpp.llama_sampler_init_penalties
    history = row.prompt + row.output
    last_n = len(history) if options.repeat_last_n < 0 else options.repeat_last_n
    apply(penalties(size, last_n, options.repeat_penalty, 0, 0), history)
    per_use = options.frequency_penalty, options.presence_penalty
    apply(penalties(size, len(row.output), 1, *per_use), row.output)
    apply(llama_cpp.llama_sampler_init_top_k(options.top_k))
    apply(llama_cpp.llama_sampler_init_top_p(options.top_p, 1))
    apply(llama_cpp.llama_sampler_init_min_p(options.min_p, 1))
    apply(llama_cpp.llama_sampler_init_temp(options.temperature))
    apply(llama_cpp.llama_sampler_init_dist(0))
    kept = data[: candidates.size]
    return np.bincount(kept["id"], kept["p"], size)


def assert_fits(counts, expected):
    """A chi-square test, at about one false alarm in 100,000."""
    freedom = len(counts) - 1
    assert ((counts - expected) ** 2 / expected).sum() < freedom + 6 * (2 * freedom) ** 0.5 + 8


@pytest.mark.parametrize("seed", range(80))
def test_the_distribution_is_that_of_llama_cpp(sweep, seed):
    rng = np.random.default_rng(seed)
    logits = rng.normal(rng.choice([-6, 0]), 2, rng.choice([259, 1031])).astype(np.float32)
    template = random_row(rng, logits)
    expected = llama_probabilities(logits, template)
    count = 300
    tokens = sweep(logits, template, [*((np.arange(count) + 0.5) / count), ALMOST_ONE])

    counts = np.bincount(tokens[:-1], minlength=len(logits))
    assert np.abs(counts - count * expected).max() < 1.01
    assert expected[tokens].all()
    if template.options.top_p < 1 and template.options.temperature >= 0.8:
        # Top-p sorts, so the last draw shows where the cut fell, however rare that token is.
        assert expected[tokens[-1]] == expected[expected > 0].min()


@pytest.mark.parametrize("options", ROUTES[1:])
def test_seeded_draws_follow_the_distribution(options):
    logits = np.random.default_rng(0).normal(0, 0.7, 60)
    expected = 3000 * llama_probabilities(logits, row(**options))
    counts = np.bincount(draws(logits, row(**options), 3000), minlength=60)
    assert np.array_equal(counts > 0, expected > 0)
    assert_fits(counts[expected > 0], expected[expected > 0])


@pytest.mark.parametrize("step", [(1, 0, 0), (0, 1, 0), (0, 0, 1), (1, -1, 0), (1, 0, -1)], ids=str)
def test_neighbouring_seeds_choices_and_indexes_are_independent(step):
    points = np.array([(seed, 1, 1) for seed in range(-3000, 3000, 3)])
    options = Options(top_k=4, top_p=1)

    def tokens(points):
        rows = [
            SamplingState(options, seed, choice, [], [0] * n) for seed, choice, n in points.tolist()
        ]
        return np.array(sample([0, 0, 0, 0, -9], rows))

    pairs = 4 * tokens(points) + tokens(points + step)
    assert_fits(np.bincount(pairs, minlength=16), len(points) / 16)


def test_randomness_depends_on_the_length_of_the_output_and_not_on_its_tokens():
    one = draws(np.zeros(50), row(prompt=[1], output=[2, 3]), 20)
    assert one == draws(np.zeros(50), row(prompt=[4, 5, 6], output=[7, 8]), 20)
    assert one != draws(np.zeros(50), row(prompt=[1], output=[2, 3, 4]), 20)


def test_a_token_does_not_depend_on_the_other_rows(monkeypatch):
    monkeypatch.setattr(sampling, "_CHUNK_BLOCKS", 2000)
    rng = np.random.default_rng(0)
    # Rounded, so that ties have to be broken the same way too.
    logits = rng.normal(0, 2, (200, 2003)).round(1)
    rows = [random_row(rng, line) for line in logits]
    alone = [sample(line, [row])[0] for line, row in zip(logits, rows, strict=True)]
    assert sample(logits, rows) == alone
    some = rng.permutation(200)[:77]
    assert sample(logits[some], [rows[i] for i in some]) == [alone[i] for i in some]


@pytest.mark.parametrize(("vocabulary", "k"), [(3, 2), (259, 258), (1031, 7), (49_157, 40)])
def test_top_k_finds_the_best_wherever_they_lie(sweep, vocabulary, k):
    rng = np.random.default_rng(0)
    depth = sampling._depth(vocabulary, k)
    column_by_column = np.argsort(np.arange(vocabulary) % (vocabulary // depth), kind="stable")
    everywhere = np.arange(vocabulary)
    for order in everywhere, everywhere[::-1], column_by_column, rng.permutation(vocabulary):
        logits = np.zeros(vocabulary)
        logits[order[:k]] = 1
        tokens = sweep(logits, row(top_k=k, top_p=1), (np.arange(k) + 0.5) / k)
        assert sorted(tokens) == sorted(order[:k])


@pytest.mark.parametrize("options", ROUTES)
def test_a_broken_row_gets_none_and_harms_no_other(options):
    logits = np.random.default_rng(0).normal(0, 2, (7, 1031))
    rows = [row(seed, **options) for seed in range(7)]
    healthy = sample(logits, rows)
    logits[1], logits[2] = np.nan, -np.inf
    logits[3, 500], logits[4, -1], logits[5, 9] = np.nan, -np.nan, np.inf
    assert sample(logits, rows) == [healthy[0], None, None, None, None, None, healthy[6]]


@pytest.mark.parametrize("options", ROUTES)
def test_no_bias_or_draw_brings_back_a_banned_token(sweep, options):
    logits = np.full(100, -np.inf)
    logits[[0, 7, 50, 99]] = 60, 30, -20, 30
    bans = {"end_tokens": [7, 99], "suppressed": [0]}
    uniforms = [0, 0.5, ALMOST_ONE]
    endless = row(ignore_eos=True, logit_bias={0: 100, 7: 100}, **options)
    assert sweep(logits, endless, uniforms, **bans) == [50, 50, 50]
    assert sweep(logits, row(logit_bias={7: 50}, **options), [0.5], **bans) == [7]
    logits[50] = -np.inf
    assert sweep(logits, endless, uniforms, **bans) == [None, None, None]


@pytest.mark.parametrize(
    ("options", "token"),
    [
        ({}, 0),
        ({"repeat_penalty": 2, "repeat_last_n": 0}, 0),
        ({"repeat_penalty": 2, "repeat_last_n": 2}, 1),
        ({"repeat_penalty": 2, "repeat_last_n": 3}, 2),
        ({"repeat_penalty": 2, "repeat_last_n": -1}, 3),
        ({"repeat_penalty": 2, "repeat_last_n": 2**31 - 1}, 3),
        ({"presence_penalty": 0.06}, 0),
        ({"frequency_penalty": 0.06, "repeat_last_n": 0}, 1),
        ({"frequency_penalty": 2, "presence_penalty": 2}, 1),
        ({"logit_bias": {3: 1, 4: 100, 2**31 - 1: 100}}, 3),
    ],
    ids=str,
)
def test_each_penalty_looks_at_its_own_history(options, token):
    greedy = row(prompt=[2, 1], output=[0, 0], temperature=0, **options)
    assert sample([4.0, 3.9, 3.8, 3.7], [greedy]) == [token]


@pytest.mark.parametrize("top_k", [0, 40, 2**31 - 1])
@pytest.mark.parametrize(
    "options",
    [{"temperature": 1e-40}, {"temperature": 5e-324}, {"top_p": 0}, {"min_p": 1}, {"top_k": 1}],
    ids=str,
)
def test_extreme_settings_leave_only_the_best(options, top_k):
    logits = np.random.default_rng(0).normal(0, 3, 1031)
    settings = UNFILTERED | {"temperature": 100, "top_k": top_k} | options
    rows = [row(seed, **settings) for seed in (-(2**63), -1, 0, 1, 2, 2**63 - 1)]
    assert sample(logits, rows) == [logits.argmax()] * 6


@pytest.mark.parametrize("top_k", [0, 40])
def test_equal_logits_are_cut_by_count(top_k):
    logits = np.r_[np.zeros(8), np.full(92, -np.inf)]
    for top_p, kept in (0, 1), (0.5, 4), (0.51, 5), (1, 8):
        assert len(set(draws(logits, row(top_k=top_k, top_p=top_p, min_p=1), 100))) == kept


@pytest.mark.parametrize("top_k", [0, 2])
def test_heat_revives_tokens_that_a_top_p_of_one_must_keep(top_k):
    hot = row(temperature=100, top_k=top_k, top_p=1, min_p=0)
    assert set(draws([1000, 880, -np.inf], hot, 50)) == {0, 1}


def test_a_step_may_have_no_rows():
    assert sample(np.zeros(10), []) == []


def test_temporaries_stay_small():
    line = np.random.default_rng(0).standard_normal(151_936, np.float32)
    rows = [row()] * 128 + [row(**options) for options in ROUTES]
    logits = np.tile(line, (len(rows), 1))
    tracemalloc.start()
    try:
        Sampler(len(line), []).sample(logits, rows)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 6 << 20


@pytest.mark.parametrize("kept", [1, 3, 150, 900])
@pytest.mark.parametrize(
    "fields", [{}, {"temperature": 0}, {"top_k": 0}, {"top_k": 2, "top_p": 1, "ignore_eos": True}]
)
def test_a_grammar_s_mask_draws_as_if_only_its_tokens_were_there(kept, fields):
    rng = np.random.default_rng(kept)
    logits = rng.normal(0, 2, 1001).astype(np.float32)
    allowed = rng.permutation(1001) < kept
    mask = np.packbits(allowed, bitorder="little").tobytes()
    # The best allowed token ends the answer, which a grammar may do despite `ignore_eos`.
    sampler = Sampler(1001, [int(np.where(allowed, logits, -np.inf).argmax())])
    free = Options(**fields | {"ignore_eos": False})
    seeds = range(200)
    drawn = sampler.sample(
        np.tile(logits, (200, 1)),
        [SamplingState(Options(**fields), s, 0, [], [], mask) for s in seeds],
    )
    assert drawn == sampler.sample(
        np.tile(np.where(allowed, logits, -np.inf), (200, 1)),
        [SamplingState(free, s, 0, [], []) for s in seeds],
    )


def test_a_lone_row_draws_what_it_draws_in_a_batch():
    rng = np.random.default_rng(1)
    logits = rng.normal(0, 2, (300, 5000))
    logits[7, 4999] = logits[8, 3] = np.nan
    extremes = [row(top_p=0), row(min_p=1), row(temperature=1e-40), row(temperature=100, min_p=0)]
    rows = [
        *extremes,
        *(row(seed) for seed in range(6)),
        *(random_row(rng, x) for x in logits[10:]),
    ]
    alone = [sample(line, [row])[0] for line, row in zip(logits, rows, strict=True)]
    assert sample(logits, rows) == alone and alone[7:9] == [None, None]
