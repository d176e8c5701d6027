"""The CPU time that a server or a job takes for each token, over a runner that costs nothing."""

import json
import resource
import sys
import tempfile
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from pathlib import Path
from random import Random

import psutil
from gevent import monkey  # type: ignore[import-untyped]

from loadtest.client import DEADLINE_S, LoadClient
from loadtest.command import CannotRun, exit_status, positive
from loadtest.figures import DASH, table
from loadtest.micro.paced_runner import PROMPT_TOKENS, SLOTS
from loadtest.prompts import Kind, LoadRequest, prose
from loadtest.race.measure import send_all
from loadtest.race.random_model import Dimensions, write_model
from loadtest.race.workloads import Workload
from loadtest.servers import ChildProcess, SlotwiseProcess

_MODEL = Dimensions(layers=1, width=32, ffn_width=32, heads=1, kv_heads=1, vocabulary=512)
_PROMPT = prose(Random(0), round(4.5 * PROMPT_TOKENS))
# A chat has a system prompt.
_ROUTES: dict[str, tuple[Kind, str | None]] = {
    "Chat": ("plain", "Be brief."),
    "Chat, streamed": ("streaming", "Be brief."),
    "Completion, streamed": ("streaming", None),
}
_COLUMNS = "Route|Tokens an answer|µs a token|µs a request|Client's µs a token"
_POLL_S = 0.05


class SupervisorBench:
    def __init__(self, options: Namespace, folder: Path) -> None:
        self._clients, self._lengths, self._folder = options.clients, options.tokens, folder
        self._requests = 2 * options.clients
        self._slotwise = [sys.executable, "-m", "loadtest.micro.paced_runner", options.step_ms]
        write_model(model := folder / "model.gguf", _MODEL)
        self._model = model

    def over_http(self) -> Iterator[list[str]]:
        command = [*self._slotwise, "serve", self._model, "--host", "127.0.0.1", "--port", "0"]
        with SlotwiseProcess(command, {}, self._folder / "server.log") as server:
            server.wait_until_listening().wait_for(server.runner)
            client = LoadClient(server.endpoint, self._model.name, exact=True)
            for route, (kind, system) in _ROUTES.items():
                for tokens in self._lengths:
                    request = LoadRequest(1, _PROMPT, tokens, system, kind)
                    workload = Workload(route, self._clients, [request] * self._requests, request)
                    server_s, client_s = _cpu_s(server.process), time.process_time()
                    send_all(client, workload, DEADLINE_S)
                    server_s = _cpu_s(server.process) - server_s
                    client_us = 1e6 * (time.process_time() - client_s) / self._requests / tokens
                    yield [*self._row(route, tokens, server_s), f"{client_us:.1f}"]

    def in_a_job(self) -> Iterator[list[str]]:
        start_s = self._job_s(1, 1)
        for tokens in self._lengths:
            job_s = self._job_s(1 + self._requests, tokens) - start_s
            yield [*self._row("`slotwise batch`", tokens, job_s), DASH]

    def _job_s(self, rows: int, tokens: int) -> float:
        source, target = self._folder / "prompts.jsonl", self._folder / "answers.jsonl"
        lines = (json.dumps({"prompt": f"{row} {_PROMPT}"}) + "\n" for row in range(rows))
        source.write_text("".join(lines))
        command = [*self._slotwise, "batch", self._model, source, "-o", target, "--overwrite"]
        with ChildProcess([*command, "--max-tokens", tokens], {}, self._folder / "job.log") as job:
            # A process that has ended keeps its times until it is waited for.
            while job.process.status() != psutil.STATUS_ZOMBIE:
                time.sleep(_POLL_S)
            cpu_s = _cpu_s(job.process)
            if job.popen.wait():
                raise CannotRun(f"slotwise batch failed:\n{job.last_lines()}")
        return cpu_s

    def _row(self, route: str, tokens: int, cpu_s: float) -> list[str]:
        request_us = 1e6 * cpu_s / self._requests
        return [route, str(tokens), f"{request_us / tokens:.1f}", f"{request_us:,.0f}"]


def _cpu_s(process: psutil.Process) -> float:
    """Without its children, such as the runner."""
    times = process.cpu_times()
    return times.user + times.system


def main() -> int:
    parser = ArgumentParser("python -m loadtest.micro.supervisor", description=__doc__)
    add, count = parser.add_argument, positive(int)
    add("--clients", type=count, default=SLOTS, metavar="N", help="each asks twice (%(default)s)")
    add("--tokens", type=count, nargs="+", default=[128, 512], metavar="N", help="(%(default)s)")
    add("--step-ms", type=positive(float), default=20, metavar="MS", help="(%(default)s)")
    options = parser.parse_args()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most_files, 4 * SLOTS), most_files))
    monkey.patch_socket(dns=False)
    with tempfile.TemporaryDirectory() as folder:
        bench = SupervisorBench(options, Path(folder))
        print(table(_COLUMNS, [*bench.over_http(), *bench.in_a_job()]))
    return 0


if __name__ == "__main__":
    sys.exit(exit_status("supervisor", main))
