"""Rate-limit headers, a small queue and a late failure, on a model from an Ollama store."""

import hashlib
import json
import signal
from types import SimpleNamespace

import openai
import pytest

from slotwise.api.openai.rate_limits import requests_per_minute
from tests.models.files import write_files
from tests.server import serving

# The client marks text completions as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

HI = [{"role": "user", "content": "Hi"}]


@pytest.fixture
def server(tiny_model, tmp_path):
    layers = {
        "model": tiny_model().read_bytes(),
        "system": b"Be brief.",
        "params": b'{"num_predict": 3}',
    }
    digests = {kind: hashlib.sha256(data).hexdigest() for kind, data in layers.items()}
    listed = [
        {"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{digest}"}
        for kind, digest in digests.items()
    ]
    files = {f"blobs/sha256-{digests[kind]}": data for kind, data in layers.items()}
    manifest = json.dumps({"layers": listed}).encode()
    write_files(tmp_path, files | {"manifests/registry.ollama.ai/library/tiny/latest": manifest})
    with serving(None, "--max-queue", 64, env={"OLLAMA_MODELS": tmp_path}) as server:
        yield server


@pytest.fixture
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as client:
        yield client


def probe(server, model="tiny"):
    response = server.request("POST", "/v1/chat/completions", {"model": model, "messages": []})
    assert (response.status, json.loads(response.data)["error"]["param"]) == (400, "messages")
    assert response.headers["x-ratelimit-limit-tokens"] == "1000000000"
    return int(response.headers["x-ratelimit-limit-requests"])


def test_a_probe_loads_nothing_and_learns_the_pace_of_answers_only(server, client):
    assert probe(server) == probe(server, "unknown") == 60
    assert [model.id for model in client.models.list()] == ["tiny:latest"]
    assert server.health()["models"] == []
    for _ in range(40):
        assert server.request("POST", "/tokenize", {"model": "tiny", "prompt": "a"}).status == 200
    assert probe(server) == 60
    client.completions.create(model="tiny", prompt=["a"] * 40)
    assert probe(server) > probe(server, "unknown") == 60


@pytest.mark.parametrize(
    ("answers", "load", "answers_per_s", "gpu_bytes", "limit"),
    [
        (0, 0, None, 0, 60),
        (0, 0, None, 1, 300),
        (2, 1, 50, 0, 60),
        (100, 1, 0.1, 0, 60),
        (100, 1, 2, 0, 120),
        (100, 50, 0.1, 1, 6),
        (100, 50, 0.001, 0, 1),
    ],
)
def test_the_request_limit(answers, load, answers_per_s, gpu_bytes, limit):
    backlog = SimpleNamespace(recent_loads=[load] * answers, answers_per_s=answers_per_s)
    info = SimpleNamespace(gpu_bytes=gpu_bytes)
    readings = SimpleNamespace(backlog=backlog, info=info, runners=[info])
    assert requests_per_minute(readings) == limit


def test_a_stored_model_brings_its_system_prompt_and_parameters(client):
    def usage(messages, **fields):
        extra = {"ignore_eos": True, **fields}
        reply = client.chat.completions.create(model="tiny", messages=messages, extra_body=extra)
        return reply.usage.prompt_tokens, reply.usage.completion_tokens

    assert usage(HI) == (40, 3)
    assert usage([{"role": "developer", "content": "B"}, *HI], max_tokens=5) == (32, 5)


def test_a_full_queue_admits_no_prompt_and_a_late_failure_is_an_event(server, client):
    with pytest.raises(openai.BadRequestError, match="even an empty queue"):
        client.completions.create(model="tiny", prompt=["a"] * 65)

    endless = {"ignore_eos": True, "shift": True, "max_tokens": 10**9}
    with client.completions.with_streaming_response.create(
        model="tiny", prompt="a", stream=True, extra_body=endless
    ) as response:
        with pytest.raises(openai.RateLimitError) as refusal:
            client.completions.create(model="tiny", prompt=["a"] * 64)
        assert int(refusal.value.response.headers["Retry-After"]) >= 1
        assert server.metric("queue_requests") == 1

        server.process.send_signal(signal.SIGINT)
        *chunks, last = filter(None, response.read().split(b"\n\n"))
    server.process.wait()
    assert json.loads(last.removeprefix(b"data: "))["error"]["code"] == "unavailable"
    assert chunks and all(b'"finish_reason":null' in chunk for chunk in chunks)
