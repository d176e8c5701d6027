import json
from collections import Counter

import numpy as np
import pytest
from gguf import GGUFReader, dequantize

from loadtest.command import CannotRun
from loadtest.prompts import Corpus, read_text
from loadtest.race import random_model
from loadtest.race.random_model import Dimensions, write_model
from loadtest.race.workloads import build

TOY = Dimensions(layers=2, width=64, ffn_width=96, heads=4, kv_heads=2, vocabulary=3000)


@pytest.fixture(scope="module")
def toy_model(tmp_path_factory):
    path = tmp_path_factory.mktemp("race") / "toy.gguf"
    write_model(path, TOY)
    return path


@pytest.fixture(scope="module")
def corpus(toy_model):
    return Corpus(toy_model, read_text([]))


def within(values, low, high):
    """Inside the range, and reaching into both of its outer quarters."""
    values, quarter = list(values), (high - low) / 4
    return low <= min(values) <= low + quarter and high - quarter <= max(values) <= high


@pytest.mark.parametrize(
    ("name", "size", "clients", "requests", "prompt", "output"),
    [
        ("unique", "cpu", 32, 64, (40, 200), (16, 112)),
        ("single", "cpu", 1, 3, (100, 100), (256, 256)),
        ("short", "cpu", 32, 32, (40, 100), (16, 40)),
        ("sweep-32", "gpu", 32, 64, (20, 60), (16, 48)),
    ],
)
def test_unique_prompts_share_only_the_bos(corpus, name, size, clients, requests, prompt, output):
    workload = build(name, corpus, size, 1, 0)
    assert {request.tokens[:1] for request in workload.sent} == {workload.bos}
    prompts = [corpus.tokenize(request.prompt).tokens for request in workload.requests]
    assert (workload.clients, len(prompts)) == (clients, requests)
    assert within(map(len, prompts), *prompt)
    assert within((request.max_tokens for request in workload.requests), *output)
    assert len({tokens[:2] for tokens in [*prompts, workload.warm_up.tokens]}) == requests + 1
    assert workload.distinct_tokens == sum(r.cells for r in workload.requests) - (requests - 1)


@pytest.mark.parametrize(
    ("name", "heads", "shared", "own"),
    [("fewshot", 1, 1000, (20, 60)), ("docqa", 8, 600, (20, 40))],
)
def test_shared_prefixes_are_exact_and_counted_once(corpus, name, heads, shared, own):
    workload = build(name, corpus, "cpu", 1, 0)
    prompts = [corpus.tokenize(request.prompt).tokens for request in workload.requests]
    assert list(Counter(tokens[:shared] for tokens in prompts).values()) == [64 // heads] * heads
    assert within((len(tokens) - shared for tokens in prompts), *own)
    starts = {tokens[:end] for tokens in prompts for end in range(1, len(tokens) + 1)}
    assert workload.distinct_tokens == len(starts) + sum(r.max_tokens for r in workload.requests)


def test_the_seed_decides_the_prompts_and_their_shuffled_order(corpus):
    first, again, other = (build("docqa", corpus, "cpu", 0.5, seed) for seed in (0, 0, 1))
    assert first == again != other
    documents = [request.tokens[1] for request in first.requests]
    assert documents != documents[:4] * 8
    assert len(set(documents[:8])) > 1


def test_the_experiments(corpus):
    copy, plain, stall, unique = (
        build(name, corpus, "cpu", 1, 0) for name in ("copy", "no-copy", "stall", "unique")
    )
    assert [r.cells for r in copy.requests] == [r.cells for r in plain.requests]
    assert all(r.temperature == 0 and r.original in r.prompt for r in copy.requests)
    assert len(stall.long_prompt.tokens) == 2000
    tight = build("tight", corpus, "cpu", 1, 0)
    assert (tight.name, tight.requests) == ("tight", unique.requests)
    assert unique.tight_pool == round(sum(r.cells for r in unique.requests) / 8)


def test_text_comes_from_plain_files_and_the_sentences_in_json_rows(tmp_path):
    rows = [{"id": "a1", "q": "Why is that?", "more": [{"a": "It just is."}, 7]}, "One more row."]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)) + "\n")
    (tmp_path / "b.txt").write_text("Plain.")
    text = read_text([tmp_path / "a.jsonl", tmp_path / "b.txt"])
    assert text == "Why is that?\nIt just is.\n\nOne more row.\n\nPlain."


def test_too_little_text_is_refused(toy_model):
    with pytest.raises(CannotRun, match=r"the text has \d+ tokens and needs 1,998"):
        build("fewshot", Corpus(toy_model, "Just these few words of text."), "cpu", 1, 0)


def test_the_random_model_reuses_blocks_but_no_row(tmp_path, monkeypatch):
    monkeypatch.setattr(random_model, "_RING_BLOCKS", 4001)
    write_model(path := tmp_path / "a.gguf", Dimensions(1, 256, 512, 2, 1, 512))
    tensors = [each for each in GGUFReader(path).tensors if len(each.shape) > 1]
    assert sum(each.n_elements for each in tensors) > 5 * 32 * 4001
    rows = [bytes(row[2:34]) for each in tensors for row in each.data]
    assert len(set(rows)) == len(rows)
    for each in tensors:
        matrix = dequantize(each.data, each.tensor_type)
        assert np.linalg.matrix_rank(matrix) == min(matrix.shape)


def test_the_random_model_is_q8_0_and_has_the_size_of_llama_3(toy_model):
    types = Counter(tensor.tensor_type.name for tensor in GGUFReader(toy_model).tensors)
    assert types == {"Q8_0": 16, "F32": 5}
    sizes = [size for _, size in Dimensions().tensors()]
    assert sum(s[0] * (s[1] if s[1:] else 1) for s in sizes) == 8_030_261_248
