"""Real embedders and a reranker, by name and under defaults, against sentence-transformers."""

import numpy as np
import pytest

import slotwise

sentence_transformers = pytest.importorskip("sentence_transformers")

TEXTS = [
    "Berlin has about 3.7 million inhabitants, which makes it Germany's largest city.",
    "Berlin is well known for its museums.",
    "About 2 million people live in Paris.",
    "Knead the dough for ten minutes,  then let it rest.\n",
    "def area(r):\n    return 3.14 * r ** 2",
    "Größe, café, naïve; Привет; 한국어 문장; 日本語のテキスト; हिन्दी भाषा 😀",
    "ok",
    "The census counts the people of every district of the city once in ten years. " * 60,
]


@pytest.mark.parametrize(
    "name",
    [
        "sentence-transformers/all-MiniLM-L6-v2",
        "intfloat/e5-small-v2",
        "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    ],
)
def test_an_embedder_gives_the_same_vectors(name):
    reference = sentence_transformers.SentenceTransformer(name)
    expected = reference.encode(TEXTS, normalize_embeddings=True)
    with slotwise.open(name, threads=1) as model:
        found = model.embed(TEXTS, truncate=True)
    assert (found * expected).sum(-1).min() >= 0.999
    assert np.argsort(found @ found[0]).tolist() == np.argsort(expected @ expected[0]).tolist()


def test_a_reranker_gives_the_same_ranking():
    name, query = "cross-encoder/ms-marco-MiniLM-L6-v2", "How many people live in Berlin?"
    expected = sentence_transformers.CrossEncoder(name).rank(query, TEXTS)
    with slotwise.open(name, threads=1) as model:
        found = model.rerank(query, TEXTS, truncate=True)
    assert [each.index for each in found] == [each["corpus_id"] for each in expected]
    scores = [each["score"] for each in expected]
    assert [each.score for each in found] == pytest.approx(scores, abs=0.15)
