import http.client
import json

import ollama
import psutil
import pytest

from slotwise.api.ollama.pull import MAX_DOWNLOADS, MAX_PULLS
from tests.hub import running_hub
from tests.ollama_store import add_model
from tests.server import serving
from tests.waiting import block_until


@pytest.fixture(scope="module")
def hub(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("hub")
    add_model(folder / "ollama", "stored", tiny_model())
    with running_hub(folder) as hub:
        for name in ("tiny", "slow"):
            hub.publish(f"org/{name}", {f"{name}-Q8_0.gguf": tiny_model().read_bytes()})
        yield hub


@pytest.fixture(scope="module")
def server(hub):
    with serving(None, env=hub.environment) as server:
        yield server
        assert "Traceback" not in server.log()


@pytest.fixture(scope="module")
def client(server):
    with ollama.Client(server.url) as client:
        yield client


def test_only_pull_downloads(hub, client, tiny_model):
    hub.requests.clear()
    for ask in (client.generate, client.chat, client.show):
        with pytest.raises(ollama.ResponseError, match="404"):
            ask("hf.co/org/tiny")
    assert hub.requests == []

    *reports, last = client.pull("hf.co/org/tiny", stream=True)
    assert reports[-1].completed == reports[-1].total == tiny_model().stat().st_size
    assert last.status == "success"
    assert "hf.co/org/tiny:latest" in [model.model for model in client.list().models]
    options = {"num_predict": 3, "ignore_eos": True}
    assert client.generate("hf.co/org/tiny", "Hi", options=options, keep_alive=0).eval_count == 3
    assert client.ps().models == []
    assert client.pull("org/tiny").status == "success"
    assert hub.downloads.count("tiny-Q8_0.gguf") == 1


def test_a_name_that_cannot_be_pulled_gets_a_status(client, tiny_model):
    for name, cause in (
        ("org/absent", "org/absent"),
        ("llama3.2", "not a Hugging Face name"),
        (str(tiny_model()), "not a Hugging Face name"),
    ):
        with pytest.raises(ollama.ResponseError, match=cause) as refused:
            list(client.pull(name, stream=True))
        assert refused.value.status_code == 404


def test_a_model_in_ollamas_store_needs_no_pull(hub, client):
    hub.requests.clear()
    assert client.pull("stored").status == "success"
    assert hub.requests == []


def test_pulls_are_bounded_and_end_with_their_clients(hub, server, client):
    def downloads():
        return psutil.Process(server.process.pid).children()

    block_until(lambda: not downloads())
    hub.flowing.clear()
    pulls = [http.client.HTTPConnection("127.0.0.1", server.port) for _ in range(MAX_PULLS + 1)]
    for number, pull in enumerate(pulls):
        pull.request("POST", "/api/pull", json.dumps({"model": "org/slow", "stream": number == 0}))
        server.health()  # Keeps them in order.
    assert pulls[-1].getresponse().status == 503
    assert hub.stalled.wait(60)
    block_until(lambda: len(downloads()) == MAX_DOWNLOADS)

    for pull in reversed(pulls):
        pull.close()
    block_until(lambda: not downloads())
    hub.flowing.set()
    assert "org/slow:Q8_0" not in [model.model for model in client.list().models]
