"""Embeddings in both dialects, from a tiny BERT and from a model that makes text."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import ollama
import openai
import pytest

from tests.ollama_store import add_model
from tests.server import serving
from tests.tiny_embedding_model import (
    TOKENS,
    WIDTH,
    hidden_states,
    ids_of,
    write_tiny_bert,
)

WINDOW = 128
TEXTS = ["a tiny model", "Embeds", "these three texts"]


def unit(vector):
    return vector / np.linalg.norm(vector)


def expected(text, dimensions=None):
    return pytest.approx(unit(hidden_states(ids_of(text)).mean(0)[:dimensions]), abs=2e-3)


@pytest.fixture(scope="module")
def server(tiny_model, tmp_path_factory):
    store = tmp_path_factory.mktemp("store")
    add_model(store, "cls", write_tiny_bert(store / "cls", pooling="cls", says_add_bos=False))
    add_model(store, "prompted", write_tiny_bert(store / "prompted", prompt=" " * 300 + "to find "))
    add_model(store, "llama", tiny_model())
    bert = write_tiny_bert(store / "bert.gguf", context=WINDOW)
    with serving(bert, "--max-queue", 200, env={"OLLAMA_MODELS": store}) as server:
        yield server
        assert server.metric("restarts") == 0
        assert "Traceback" not in server.log()


@pytest.fixture(scope="module")
def embed(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as client:
        yield lambda given, model="bert", **more: client.embeddings.create(
            model=model, input=given, **more
        )


@pytest.fixture(scope="module")
def client(server):
    with ollama.Client(server.url) as client:
        yield client


def test_every_form_of_input_gives_the_model_s_unit_vectors(embed):
    tokens = [ids_of(text) for text in TEXTS]
    own = {"extra_body": {"own_token_ids": True}}
    for reply in embed(TEXTS), embed(tokens, **own), embed(TEXTS, encoding_format="float"):
        assert [each.index for each in reply.data] == [0, 1, 2]
        assert [each.embedding for each in reply.data] == [expected(text) for text in TEXTS]
        assert reply.usage.to_dict() == {"prompt_tokens": 37, "total_tokens": 37}
    for one in TEXTS[0], tokens[0]:
        assert [each.embedding for each in embed(one, **own).data] == [expected(TEXTS[0])]
    assert embed(TEXTS[1], dimensions=8).data[0].embedding == expected(TEXTS[1], 8)


@pytest.mark.parametrize("given", [[1, 2], [[1, 2]], ["a", [1, 2]], [[9906, 1917]]])
def test_token_ids_are_refused_unless_they_are_said_to_be_the_model_s_own(embed, given):
    with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
        embed(given)


def test_cls_pooling_gets_its_token_whatever_the_file_says(embed):
    first_state = unit(hidden_states(ids_of(TEXTS[0]))[0])
    assert embed(TEXTS[0], "cls").data[0].embedding == pytest.approx(first_state, abs=2e-3)


def test_a_model_s_default_prompt_goes_before_each_text(embed):
    assert embed(TEXTS[0], "prompted").data[0].embedding == expected(f"to find {TEXTS[0]}")


def test_a_model_that_makes_text_embeds_too(embed, client):
    ours, other = (each.embedding for each in embed(["Hello", "Help"], "llama").data)
    assert (np.linalg.norm(ours), len(ours)) == (pytest.approx(1), 64)
    assert client.embed("llama", "Hello").embeddings == [pytest.approx(ours, abs=2e-3)]
    assert np.dot(ours, other) < 0.99


def test_requests_that_share_batches_get_their_own_vectors(embed):
    texts = [letter * (1 + at) for at, letter in enumerate("abcdefghijklmnopqrst")]
    with ThreadPoolExecutor(10) as threads:
        replies = list(threads.map(embed, texts))
    assert [reply.data[0].embedding for reply in replies] == [expected(text) for text in texts]


def test_ollama_s_routes(client):
    reply = client.embed("bert", TEXTS)
    assert (reply.embeddings, reply.prompt_eval_count) == ([expected(t) for t in TEXTS], 37)
    assert client.embed("bert", TEXTS[0], dimensions=5).embeddings == [expected(TEXTS[0], 5)]
    mean = hidden_states(ids_of(TEXTS[0])).mean(0)
    assert client.embeddings("bert", TEXTS[0]).embedding == pytest.approx(mean, abs=1e-2)
    assert (client.embed("bert", []).embeddings, client.embeddings("bert").embedding) == ([], [])
    assert client.show("bert").capabilities == ["embedding"]


def test_a_long_input_is_cut_only_when_asked(server, embed, client):
    fits, long = "a " * (WINDOW - 2), "a " * (WINDOW + 3)
    with pytest.raises(openai.BadRequestError) as refusal:
        embed([fits, long])
    assert (refusal.value.code, refusal.value.param) == ("context_length_exceeded", "input[1]")
    whole, cut = (reply := embed([fits, long], extra_body={"truncate": True})).data
    assert (whole.embedding, cut.embedding) == (expected(fits), expected(fits))
    assert (cut.truncated_tokens, reply.usage.truncated_tokens) == (5, 5)

    with pytest.raises(
        ollama.ResponseError, match=r"128 tokens, but the input has 133.* input\[1\]"
    ):
        client.embed("bert", [fits, long])
    with pytest.raises(ollama.ResponseError, match=r"10 tokens, but the input has 128.* is prompt"):
        client.embeddings("bert", fits, options={"num_ctx": 10})
    for route in "/api/embed", "/api/embeddings":
        body = {"input": long, "prompt": long, "truncate": True}
        assert json.loads(server.request("POST", route, body).data)["truncated_tokens"] == 5


def test_embeddings_are_logged_and_counted(server, embed):
    before = server.metric("requests", model="bert", outcome="ok")
    embed(["abcdefghijk"] * 7)
    server.wait_for_log(r"/v1/embeddings 200 \S+ model=bert prompt_tokens=91 output_tokens=0")
    assert server.metric("requests", model="bert", outcome="ok") == before + 1


@pytest.mark.parametrize(
    ("route", "fields", "field"),
    [
        ("/v1/embeddings", {"input": None}, "input"),
        ("/v1/embeddings", {"input": []}, "input"),
        ("/v1/embeddings", {"input": ["a"] * 2049}, "input"),
        ("/v1/embeddings", {"input": ["a"] * 201}, "input"),
        ("/v1/embeddings", {"input": [len(TOKENS)], "own_token_ids": True}, "input"),
        ("/v1/embeddings", {"input": [[1], []], "own_token_ids": True}, "input[1]"),
        ("/v1/embeddings", {"dimensions": 0}, "dimensions"),
        ("/v1/embeddings", {"dimensions": WIDTH + 1}, "dimensions"),
        ("/v1/embeddings", {"encoding_format": "int8"}, "encoding_format"),
        ("/v1/embeddings", {"truncate_prompt_tokens": 5}, "truncate_prompt_tokens"),
        ("/v1/completions", {"prompt": "a"}, "model"),
        ("/api/embed", {"input": ["a", 1]}, "input[1]"),
        ("/api/embed", {"model": "llama", "input": ["a", ""]}, "input[1]"),
        ("/api/embed", {"dimensions": -1}, "dimensions"),
        ("/api/embed", {"options": {"num_ctx": 1}}, "options.num_ctx"),
        ("/api/embeddings", {"prompt": ["a"]}, "prompt"),
        ("/api/generate", {"prompt": "a"}, "model"),
    ],
)
def test_bad_input_names_its_field(server, route, fields, field):
    response = server.request("POST", route, {"input": "a"} | fields)
    error = json.loads(response.data)["error"]
    message = error if route.startswith("/api") else error["message"]
    assert (response.status, message.partition(": ")[0]) == (400, field)
