"""Starts each kind of server on a loopback port that it picks, and leaves nothing of it behind."""

import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Self

import psutil
from prometheus_client.parser import text_string_to_metric_families

from loadtest.client import Endpoint
from loadtest.command import NETWORK_ERRORS, CannotRun, output_of

OLLAMA_SLOTS = 8
OLLAMA_MODEL = "race"
# These come last, so that no flag or variable can move a server off loopback.
_ADDRESS = ("--host", "127.0.0.1", "--port", "0")
_LISTENING = r"[Ll]istening on (?:http://)?(127\.0\.0\.1:\d+)\s"
_POLL_S = 0.05


class ChildProcess:
    """A process whose output goes to a log. Leaving the `with` block ends it and its children."""

    # From SIGINT to SIGKILL. Short, since a peer would first work off an abandoned run's queue.
    _grace_s = 0.5

    def __init__(
        self, command: Sequence[object], env: Mapping[str, str], log: Path, cwd: Path | None = None
    ) -> None:
        with log.open("wb") as out:
            self.popen = subprocess.Popen(
                [*map(str, command)],
                cwd=cwd,
                env={**os.environ, **env},
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=out,
            )
        self.process = psutil.Process(self.popen.pid)
        self._log = log
        self._children: set[psutil.Process] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.tree()
        self.popen.send_signal(signal.SIGINT)
        try:
            with suppress(subprocess.TimeoutExpired):
                self.popen.wait(self._grace_s)
        finally:
            self.popen.kill()
            self.popen.wait()
            # A frozen child cannot see that its server is gone. psutil skips a reused pid.
            for child in self._children:
                with suppress(psutil.NoSuchProcess):
                    child.kill()

    @property
    def alive(self) -> bool:
        return self.popen.poll() is None

    def tree(self) -> list[psutil.Process]:
        with suppress(psutil.NoSuchProcess):
            self._children.update(self.process.children(recursive=True))
        return [self.process, *self._children]

    def last_lines(self) -> str:
        return "\n".join(self._log.read_text(errors="replace").splitlines()[-10:])


class ServerProcess(ChildProcess):
    endpoint = Endpoint("")

    def wait_until_listening(self, api_key: str | None = None) -> Self:
        match = self.wait_for(lambda: re.search(_LISTENING, self._log.read_text(errors="replace")))
        self.endpoint = Endpoint(f"http://{match[1]}", api_key)
        return self

    def wait_for(self, condition: Callable[[], Any]) -> Any:
        """It needs no deadline: a server that cannot load exits."""
        while not (result := condition()):
            if not self.alive:
                raise CannotRun(f"the server did not start:\n{self.last_lines()}")
            time.sleep(_POLL_S)
        return result


class MetricsSnapshot:
    def __init__(self, text: str) -> None:
        families = text_string_to_metric_families(text)
        self._samples = [sample for family in families for sample in family.samples]

    def count(self, name: str, **labels: str) -> int:
        return round(self.total(name, **labels))

    def total(self, name: str, **labels: str) -> float:
        """The sum of the samples that have these labels."""
        named = (sample for sample in self._samples if sample.name == f"slotwise_{name}")
        return sum(s.value for s in named if labels.items() <= s.labels.items())


class SlotwiseProcess(ServerProcess):
    _grace_s = 10.0

    def model(self) -> dict[str, Any]:
        """The served model as /health shows it, or nothing if there is no answer."""
        try:
            return dict(self.endpoint.json("/health")["models"][0])
        except (*NETWORK_ERRORS, LookupError, ValueError):
            return {}

    def metrics(self) -> MetricsSnapshot:
        return MetricsSnapshot(self.endpoint.fetch("/metrics").decode())

    def runner(self) -> psutil.Process | None:
        """The ready runner that /health names, but only if it is a child of this server."""
        model = self.model()
        if model.get("state") == "ready" and model.get("pid"):
            with suppress(psutil.NoSuchProcess):
                if (runner := psutil.Process(model["pid"])).parent() == self.process:
                    self._children.add(runner)
                    return runner
        return None


@contextmanager
def slotwise_server(
    model: str | Path, flags: Sequence[str], log: Path, api_key: str | None = None
) -> Iterator[SlotwiseProcess]:
    command = [sys.executable, "-m", "slotwise", "serve", model, *flags, *_ADDRESS]
    with SlotwiseProcess(command, {"SLOTWISE_API_KEY": api_key} if api_key else {}, log) as server:
        server.wait_until_listening(api_key).wait_for(server.runner)
        yield server


@contextmanager
def llama_server(
    program: Path, model: Path, flags: Sequence[str], log: Path
) -> Iterator[ServerProcess]:
    command = [program, "-m", model, "--offline", "--no-ui", *flags, *_ADDRESS]
    with ServerProcess(command, {}, log) as server:
        endpoint = server.wait_until_listening().endpoint
        server.wait_for(lambda: endpoint.json("/health").get("status") == "ok")
        yield server


@contextmanager
def openvino_server(
    python: Path, arguments: Sequence[object], log: Path
) -> Iterator[ServerProcess]:
    script = Path(__file__).parent / "race" / "openvino_server.py"
    # -I keeps our modules, and PYTHONPATH, out of OpenVINO's environment.
    with ServerProcess([python, "-I", script, *arguments], {}, log) as server:
        yield server.wait_until_listening()


@contextmanager
def ollama_server(
    program: Path, model: Path, window: int, home: Path, log: Path
) -> Iterator[ServerProcess]:
    """The first request loads the model."""
    env = {
        "HOME": str(home),
        "OLLAMA_HOST": "127.0.0.1:0",
        "OLLAMA_NO_CLOUD": "1",
        "OLLAMA_NUM_PARALLEL": str(OLLAMA_SLOTS),
        "OLLAMA_CONTEXT_LENGTH": str(window),
        "OLLAMA_FLASH_ATTENTION": "1",
        "OLLAMA_KEEP_ALIVE": "-1",
    }
    with ServerProcess([program, "serve"], env, log) as server:
        endpoint = server.wait_until_listening().endpoint
        if not endpoint.json("/api/tags")["models"]:
            (recipe := home / "Modelfile").write_text(f'FROM "{model}"\n')
            command = [program, "create", OLLAMA_MODEL, "-f", recipe]
            output_of("ollama create", command, env | {"OLLAMA_HOST": endpoint.url})
        yield server
