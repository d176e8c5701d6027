"""serve, ps and list."""

import json
import math
import re
import socket
import subprocess
import sys

import psutil
import pytest
from typer.testing import CliRunner

from slotwise.api import server as http_server
from slotwise.api.duration import seconds
from slotwise.cli.main import app
from slotwise.cli.server_flags import host_and_port
from slotwise.settings import Settings
from tests.ollama_store import add_model
from tests.server import environment, serving

ODD_NAME = "[bold]tiny:smile:" + "y" * 90


@pytest.fixture
def slotwise(tmp_path):
    def run(*arguments, **env):
        command = [sys.executable, "-m", "slotwise", *map(str, arguments)]
        return subprocess.run(
            command, env=environment(tmp_path, env), capture_output=True, text=True
        )

    return run


@pytest.fixture
def configure(monkeypatch, tmp_path):
    """Gives the configuration that `serve` would run with, or else its complaint."""
    configs = []

    async def note(config):
        configs.append(config)

    def run(*arguments, **env):
        monkeypatch.setattr("os.environ", environment(tmp_path, env))
        result = CliRunner().invoke(app, ["serve", *map(str, arguments)], catch_exceptions=False)
        return result.output if result.exit_code else configs.pop()

    monkeypatch.setattr(http_server, "serve", note)
    monkeypatch.setattr("logging.basicConfig", lambda **_: None)
    return run


@pytest.fixture(scope="module")
def server(tiny_model, tmp_path_factory):
    path = tmp_path_factory.mktemp("odd") / f"{ODD_NAME}.gguf"
    path.symlink_to(tiny_model())
    with serving(path, "--api-key", "sesame", "--ctx", 300) as server:
        yield server


def test_ollamas_variables_rank_last(configure):
    env = {
        "OLLAMA_HOST": "'http://localhost:8123/'",
        "OLLAMA_KEEP_ALIVE": "0",
        "OLLAMA_CONTEXT_LENGTH": "2048",
        "OLLAMA_MAX_QUEUE": "7",
        "OLLAMA_MAX_LOADED_MODELS": "0",
        "OLLAMA_LOAD_TIMEOUT": "2m",
        "OLLAMA_KV_CACHE_TYPE": "Q8_0",
        "OLLAMA_ORIGINS": "https://a.test, chrome-extension://*",
        "OLLAMA_NUM_PARALLEL": "many",
    }
    config = configure(**env)
    assert (config.host, config.port) == ("localhost", 8123)
    assert (config.keep_alive_s, config.max_models) == (0, 3)
    assert config.allowed_origins == ("https://a.test", "chrome-extension://*")
    assert config.settings == Settings(ctx=2048, max_queue=7, load_timeout_s=120, kv_type="q8_0")

    env |= {"SLOTWISE_PORT": "11434", "SLOTWISE_CTX": "99", "OLLAMA_KEEP_ALIVE": "unread"}
    config = configure("--kv-type", "f16", "--keep-alive", "-1", "--load-timeout", 0, **env)
    assert (config.host, config.port, config.keep_alive_s) == ("localhost", 11434, math.inf)
    assert config.settings == Settings(ctx=99, max_queue=7, load_timeout_s=math.inf)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("OLLAMA_HOST", "localhost:99999"),
        ("OLLAMA_KEEP_ALIVE", "1d"),
        ("OLLAMA_CONTEXT_LENGTH", "1"),
        ("OLLAMA_MAX_QUEUE", "-4"),
        ("OLLAMA_KV_CACHE_TYPE", "q3"),
        ("SLOTWISE_API_KEY", ""),
        ("SLOTWISE_KEEP_ALIVE", "nan"),
        ("--api-key", ""),
        ("--max-queue", "0"),
        ("--alias", "orphan"),
    ],
)
def test_a_bad_value_names_its_flag_or_variable(configure, name, value):
    complaint = configure(name, value) if name.startswith("-") else configure(**{name: value})
    assert re.search(f"Invalid value for .*{name}", complaint), complaint


def test_the_names_of_the_served_model(configure, tiny_model, tmp_path):
    config = configure(tiny_model(), "--alias", "gpt-4o")
    assert (config.served.name, config.aliases) == ("tiny-llama", ("gpt-4o",))
    add_model(tmp_path / "ollama", "pirate", tiny_model(), system="Arr")
    config = configure("library/pirate")
    assert (config.served.name, config.served.system) == ("pirate:latest", "Arr")
    assert config.aliases == ("library/pirate",)


def test_hosts_in_ollamas_forms():
    forms = {
        "0.0.0.0": ("0.0.0.0", 11434),
        ":1234": ("0.0.0.0", 1234),
        "example.test:1234/path": ("example.test", 1234),
        "http://example.test": ("example.test", 80),
        "https://example.test/": ("example.test", 443),
        "[::1]:1234": ("::1", 1234),
        "[::]": ("::", 11434),
        "::1": ("::1", 11434),
    }
    assert {text: host_and_port(text) for text in forms} == forms


def test_durations():
    forms = {"90": 90, "1h30m": 5400, "1.5s": 1.5, "500ms": 0.5, "-0": 0, "-1m": math.inf, 2: 2}
    assert {text: seconds(text) for text in forms} == forms
    for text in ("", "m", "5 m", "1h30", "inf", "1" * 10_000):
        with pytest.raises(ValueError, match="duration"):
            seconds(text)


def test_the_server_holds_no_engine(server):
    for route in ("/api/generate", "/api/show"):
        body = {"prompt": "Hi", "stream": False, "options": {"num_predict": 1}}
        assert "error" not in json.loads(server.request("POST", route, body).data)
    libraries = " ".join(each.path for each in psutil.Process(server.process.pid).memory_maps())
    assert "uvloop" in libraries
    assert not re.search("numpy|libllama|hf_xet", libraries)


def test_ps(server, slotwise):
    shown = slotwise("ps", OLLAMA_HOST=f":{server.port}", SLOTWISE_API_KEY="sesame")
    _, row = shown.stdout.splitlines()
    name, _, *rest = re.split(r"\s{2,}", row.strip())
    assert (name, rest) == (ODD_NAME, ["100% CPU", "300", "0", "forever"])
    refused = slotwise("ps", "--port", server.port)
    assert (refused.returncode, "--api-key" in refused.stderr) == (1, True)


def test_ps_with_no_server(slotwise):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        done = slotwise("ps", "--port", deaf.getsockname()[1])
    assert (done.returncode, "Start `slotwise serve`" in done.stderr) == (1, True)


def test_list(slotwise, tiny_model, tmp_path):
    add_model(tmp_path / "ollama", "[red]pirate", tiny_model())
    _, row = slotwise("list").stdout.splitlines()
    size = f"{tiny_model().stat().st_size / 1000:.1f}"
    assert row.split()[:4] == ["[red]pirate:latest", "ollama", size, "kB"]
