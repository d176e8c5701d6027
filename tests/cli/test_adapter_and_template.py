"""--lora and --chat-template, on a server, in a job and in a stored batch."""

import json
import os
import signal

import numpy as np
import pytest

from slotwise.models.header import read_header
from tests.api.test_batches import bodies, client_of, line, submit
from tests.cli.command import read_rows, slotwise, write_rows
from tests.models.adapters import write_gguf_adapter
from tests.ollama_store import add_model
from tests.server import serving

TEMPLATE = "{% for message in messages %}[{{ message.content }}]{% endfor %}"


@pytest.fixture
def adapter(tiny_model, tmp_path):
    def write(seed):
        shapes = {tensor.name: tensor.shape for tensor in read_header(tiny_model()).tensors}
        columns, rows = shapes[name := "blk.0.ffn_down.weight"]
        values = np.random.default_rng(seed).standard_normal
        pair = {"a": values((2, columns), np.float32), "b": values((rows, 2), np.float32)}
        tensors = {f"{name}.lora_{half}": each for half, each in pair.items()}
        return write_gguf_adapter(tmp_path / f"adapter-{seed}.gguf", tensors)

    return write


@pytest.fixture
def template(tmp_path):
    (path := tmp_path / "template.jinja").write_text(TEMPLATE)
    return path


def test_a_server_applies_both_to_its_model_alone(tiny_model, tmp_path, adapter, template):
    def post(route, model, **body):
        return json.loads(server.request("POST", route, {"model": model, **body}).data)

    def scores(model):
        reply = post("/v1/completions", model, prompt="abcd", max_tokens=1, echo=True, logprobs=0)
        return pytest.approx(reply["choices"][0]["logprobs"]["token_logprobs"][1:4], abs=1e-3)

    # All three have the same file of weights.
    for name, layers in {"served": {}, "plain": {}, "tuned": {"adapter": adapter(0)}}.items():
        add_model(tmp_path / "store", name, tiny_model(), **layers)
    env = {"OLLAMA_MODELS": tmp_path / "store", "SLOTWISE_CHAT_TEMPLATE": template}
    flags = "--lora", adapter(0), "--kv-tokens", 256, "--kernels", "ggml"
    with serving("served", *flags, env=env) as server:
        os.kill(server.runner_pid(), signal.SIGKILL)
        assert scores("library/served").expected == scores("tuned") != scores("plain").expected
        assert len(server.health()["models"]) == 3
        assert post("/api/show", "served")["template"] == TEMPLATE
        assert post("/api/show", "plain")["template"] != TEMPLATE
        assert (
            json.loads(server.request("GET", "/tokenizer_info").data)["chat_template"] == TEMPLATE
        )
        tokens = post("/tokenize", "served", messages=[{"role": "user", "content": "a"}])["tokens"]
        assert tokens[-3:] == list(b"[a]")


def test_a_job_keeps_to_its_adapter_and_template(tiny_model, tmp_path, adapter, template):
    source, output = write_rows(tmp_path / "in.jsonl", [{"prompt": "a"}] * 2), tmp_path / "o.jsonl"
    job = "batch", tiny_model(), source, "-o", output, "--max-tokens", 1, "--kernels", "ggml"
    lora, chat = ("--lora", adapter(0)), ("--chat-template", template)
    assert slotwise(*job, *lora, *chat, "--limit", 1).returncode == 0
    for flags in (lora, ("--lora", adapter(1), *chat)):
        done = slotwise(*job, *flags)
        assert (done.returncode, "is another one" in done.stderr) == (1, True)
    assert slotwise(*job, *lora, *chat).returncode == 0
    assert len(read_rows(output)) == 2


def test_a_stored_batch_keeps_to_its_adapter_and_template(tiny_model, tmp_path, adapter, template):
    def server_with(*flags, **options):
        small = "--kv-tokens", 256, "--kernels", "ggml", "--data-dir", tmp_path / "data"
        return serving(tiny_model(), *small, *flags, **options)

    def scores(reply):
        return reply["choices"][0]["logprobs"]["token_logprobs"][1:4]

    body = {"prompt": "abcd", "max_tokens": 1, "echo": True, "logprobs": 0}
    lora, chat = ("--lora", adapter(0)), ("--chat-template", template)
    # This server stores the batch, and never runs it.
    idle = "from slotwise.api.batches.dispatcher import Dispatcher as D, anyio\n"
    idle += "D._consider = lambda *_: anyio.sleep(0)"
    with server_with(*lora, *chat, prelude=idle) as server:
        batch = submit(client_of(server), [line("row", **body)])
        tuned = scores(json.loads(server.request("POST", "/v1/completions", body).data))
    for flags in (lora, ("--lora", adapter(1), *chat)):
        with server_with(*flags, ready=False) as server:
            waiting = client_of(server).batches.retrieve(batch.id)
            assert "is not the model that the batch was" in waiting.errors.data[0].message
    with server_with("--lora", adapter(0).rename(tmp_path / "moved.gguf"), *chat) as server:
        assert scores(*bodies(client_of(server), batch)) == pytest.approx(tuned, abs=1e-3)


def test_a_wrong_command_line_is_refused_before_any_model_is_fetched(template):
    done = slotwise("serve", "--lora", "adapter")
    assert (done.returncode, "needs a MODEL" in done.stderr) == (2, True)
    template.write_text("{% for %}")
    done = slotwise("run", "org/absent", "hi", "--chat-template", template)
    assert (done.returncode, "--chat-template" in done.stderr) == (2, True)
