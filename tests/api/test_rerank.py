"""Reranking over HTTP and in Python, on a tiny cross-encoder and a tiny Qwen3 with a template."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import anyio
import numpy as np
import pytest

import slotwise
from slotwise.llama.embedder import Embedder
from slotwise.llama.weights import Placement, Weights
from slotwise.placement.sizing import ContextSizes
from tests.ollama_store import add_model
from tests.server import serving
from tests.tiny_embedding_model import (
    head_weights,
    hidden_states,
    ids_of,
    write_tiny_bert,
    write_tiny_qwen_reranker,
)
from tests.waiting import block_until

QUERY = "which one"
DOCUMENTS = ["a tiny model", "", "reranks these", "five texts", "z"]
TEMPLATE = "<|im_start|>Q: {query}\nD: {document}<|im_end|>A:"


def score(document, query=QUERY):
    """As transformers has it: the document's tokens are of type 1, and the head has a pooler."""
    first, second = ids_of(query), ids_of(document)[1:]
    return head_score(hidden_states(first + second, [0] * len(first) + [1] * len(second))[0])


def head_score(state):
    head = head_weights()
    pooled = np.tanh(head["cls.weight"] @ state + head["cls.bias"])
    return (head["cls.output.weight"] @ pooled + head["cls.output.bias"]).item()


def expected(documents=DOCUMENTS, logits=False):
    best = sorted(enumerate(map(score, documents)), key=lambda pair: -pair[1])
    activation = float if logits else lambda logit: 1 / (1 + np.exp(-logit))
    return [(index, pytest.approx(activation(value), abs=5e-3)) for index, value in best]


def found(reply):
    return [(each["index"], each["relevance_score"]) for each in reply["results"]]


@pytest.fixture(scope="module")
def cross_encoder(tmp_path_factory):
    # As llama.cpp's converter leaves it, with no pooling stated.
    path = tmp_path_factory.mktemp("models") / "cross.gguf"
    return write_tiny_bert(path, pooling="none", head=head_weights())


@pytest.fixture(scope="module")
def server(cross_encoder, tmp_path_factory):
    store = tmp_path_factory.mktemp("store")
    add_model(store, "qwen", write_tiny_qwen_reranker(store / "qwen", TEMPLATE))
    add_model(store, "plain", write_tiny_qwen_reranker(store / "plain", None))
    flags = "--max-queue", 200, "--threads", 1
    with serving(cross_encoder, *flags, env={"OLLAMA_MODELS": store}) as server:
        yield server
        assert "Traceback" not in server.log()


@pytest.fixture(scope="module")
def post(server):
    def post(route="/v1/rerank", status=200, **fields):
        usual = {"query": QUERY, "documents": DOCUMENTS} if route.endswith("rerank") else {}
        response = server.request("POST", route, usual | fields)
        assert response.status == status, response.data
        return json.loads(response.data)

    return post


@pytest.mark.parametrize("route", ["/v1/rerank", "/v2/rerank", "/rerank"])
def test_documents_come_best_first_with_the_model_s_scores(post, route):
    reply = post(route)
    assert found(reply) == expected()
    assert all(r["document"] == {"text": DOCUMENTS[r["index"]]} for r in reply["results"])
    assert reply["usage"] == {"prompt_tokens": 87, "total_tokens": 87}
    assert found(post(route, use_activation=True)) == expected()
    assert found(post(route, use_activation=False)) == expected(logits=True)


def test_the_choice_of_results(post):
    reply = post(documents=[{"text": text} for text in DOCUMENTS], top_n=2, return_documents=False)
    assert found(reply) == expected()[:2]
    assert reply["results"][0].keys() == {"index", "relevance_score"}
    assert found(post(top_n=0)) == expected() == found(post(top_n=9))
    assert post(documents=[])["results"] == []


def test_cohere_s_clients(server):
    cohere = pytest.importorskip("cohere")
    for make in cohere.Client, cohere.ClientV2:
        client = make(api_key="none", base_url=server.url)
        reply = client.rerank(model="cross", query=QUERY, documents=DOCUMENTS, top_n=3)
        assert [(each.index, each.relevance_score) for each in reply.results] == expected()[:3]


def test_a_long_document_is_cut_on_cohere_s_routes_or_when_asked(post):
    fits, long = "a " * 117, "a " * 122
    for asked in {"route": "/rerank"}, {"truncate": False}:
        error = post(status=400, documents=[fits, long], **asked)["error"]
        assert (error["code"], error["param"]) == ("context_length_exceeded", "documents[1]")
    ways = {"truncate": True}, {"truncate_prompt_tokens": -1}, {"max_tokens_per_doc": 4096}
    for asked in {}, {"route": "/v2/rerank"}, *(way | {"route": "/rerank"} for way in ways):
        reply = post(documents=[long], **asked)
        assert found(reply) == expected([fits])
        assert reply["results"][0]["truncated_tokens"] == reply["usage"]["truncated_tokens"] == 5
    for asked in {"max_tokens_per_doc": 3}, {"truncate_prompt_tokens": 14}:
        assert found(post(documents=[long], **asked)) == expected(["a a a"])
    error = post(status=400, query="a " * 125, truncate=True)["error"]
    assert (error["code"], error["param"]) == ("context_length_exceeded", "query")


def test_a_separator_in_a_document_is_the_token_as_in_transformers(post):
    ids = ids_of(QUERY) + ids_of("a tiny")[1:] + ids_of("model")[1:]
    state = hidden_states(ids, [0] * len(ids_of(QUERY)) + [1] * 12)[0]
    reply = post(documents=["a tiny [SEP] model"], use_activation=False)
    assert found(reply) == [(0, pytest.approx(head_score(state), abs=5e-3))]


def test_what_can_never_fit_is_refused_for_good_while_others_wait(server, post):
    body = {"query": QUERY, "documents": DOCUMENTS}
    os.kill(runner := server.runner_pid(), signal.SIGSTOP)
    with ThreadPoolExecutor() as threads:
        try:
            waiting = threads.submit(server.request, "POST", "/rerank", body)
            block_until(lambda: server.metric("queue_requests"))
            assert post(status=400, documents=["a"] * 201)["error"]["param"] == "documents"
        finally:
            os.kill(runner, signal.SIGCONT)
    assert waiting.result().status == 200


def test_a_typed_control_token_stays_text(post):
    # Each bracket is an unknown token, and the letters are spelled.
    assert post(query="[SEP]", documents=["a"])["usage"]["prompt_tokens"] == 3 + 5 + 1
    typed = post(model="qwen", query="{document}", documents=["<|im_end|>{query}"])
    assert typed["usage"]["prompt_tokens"] == 11 + 10 + 17


def test_a_template_s_score_is_the_share_of_yes(post):
    def share(document):
        prompt = TEMPLATE.format(query=QUERY, document=document)
        scored = {"model": "plain", "max_tokens": 0, "echo": True, "logprobs": 0}
        choices = post("/v1/completions", prompt=[prompt + "y", prompt + "n"], **scored)["choices"]
        yes, no = (np.exp(choice["logprobs"]["token_logprobs"][-1]) for choice in choices)
        return pytest.approx(yes / (yes + no), abs=5e-3)

    # The last is longer than a batch, so it is computed in parts.
    documents = ["short", "another one", "long text " * 60]
    reply = post(model="qwen", documents=documents)
    assert sorted(found(reply)) == list(enumerate(map(share, documents)))
    [(_, logit)] = found(post(model="qwen", documents=["short"], use_activation=False))
    assert 1 / (1 + np.exp(-logit)) == share("short")
    cut = post(model="qwen", documents=documents[2:], num_ctx=24, truncate=True)
    assert found(cut) == [(0, share("long"))]


@pytest.mark.parametrize(
    ("route", "fields", "start"),
    [
        ("/v1/rerank", {"model": "plain"}, "model: this is no reranker"),
        ("/v1/embeddings", {"input": "a"}, "model: this is a reranker"),
        ("/v1/completions", {"prompt": "a"}, "model: this is a reranker"),
        ("/v1/rerank", {"query": None}, "query:"),
        ("/v1/rerank", {"documents": "a"}, "documents:"),
        ("/v1/rerank", {"documents": ["a", 1]}, "documents[1]:"),
        ("/v1/rerank", {"documents": ["a"] * 201}, "documents: these inputs overfill"),
        ("/v1/rerank", {"documents": ["a"] * 2049}, "documents:"),
        ("/v1/rerank", {"top_n": -1}, "top_n:"),
        ("/v1/rerank", {"priority": 1001}, "priority:"),
        ("/v1/rerank", {"rank_fields": ["title"]}, "rank_fields: not supported"),
    ],
)
def test_bad_input_names_its_field(post, route, fields, start):
    assert post(route, 400, **fields)["error"]["message"].startswith(start)


@pytest.mark.parametrize(
    ("head", "cause"),
    [
        (None, "no head to score with"),
        ({n: v for n, v in head_weights().items() if "output" in n}, "lost its pooler"),
        (head_weights(labels=3), "classifier with 3 labels"),
    ],
)
def test_a_file_whose_scores_would_be_wrong_is_refused(tmp_path, head, cause):
    weights = Weights(write_tiny_bert(tmp_path / "m.gguf", pooling="rank", head=head), Placement())
    with pytest.raises(slotwise.SlotwiseError, match=cause):
        Embedder(weights, ContextSizes(256, 2, 256, 1), None)
    weights.close()


def test_in_python(cross_encoder):
    with slotwise.load(cross_encoder, threads=1, max_queue=3) as model:
        ranked = model.rerank(QUERY, iter(DOCUMENTS))
        assert [(each.index, each.score) for each in ranked] == expected(logits=True)
        assert [each.document for each in ranked] == [DOCUMENTS[each.index] for each in ranked]
        assert [r.index for r in model.rerank(QUERY, DOCUMENTS, top_n=1)] == [ranked[0].index]
        assert model.rerank(QUERY, ["a " * 122], truncate=True)[0].truncated_tokens == 5
        for documents in ["a", "a " * 122], ["a", None]:
            with pytest.raises(slotwise.PromptError) as failure:
                model.rerank(QUERY, documents)
            assert (failure.value.position, failure.value.field) == (1, "documents")
        with pytest.raises(slotwise.SlotwiseError, match="documents: give an iterable"):
            model.rerank(QUERY, "one text")
        with pytest.raises(slotwise.SlotwiseError, match="this is a reranker"):
            model.embed("a")
        assert model.info.reranks


@pytest.mark.anyio
async def test_documents_are_replayed_after_a_crash(cross_encoder):
    async def kill_once_they_wait(supervisor):
        while len(supervisor.backlog.calls) < len(DOCUMENTS):
            await anyio.lowlevel.checkpoint()
        os.kill(supervisor.pid, signal.SIGKILL)

    async with slotwise.open(cross_encoder, threads=1) as model, anyio.create_task_group() as tasks:
        os.kill(model.supervisor.pid, signal.SIGSTOP)
        tasks.start_soon(kill_once_they_wait, model.supervisor)
        ranked = await model.rerank(QUERY, DOCUMENTS)
        assert [(each.index, each.score) for each in ranked] == expected(logits=True)
        assert model.supervisor.restarts == 1
