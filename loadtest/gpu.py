"""Checks slotwise on a GPU host: memory, overload, a killed runner, scores and the race."""

import os
import signal
import sys
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import msgspec

from loadtest.agreement import PROMPTS
from loadtest.command import NETWORK_ERRORS, CannotRun, exit_status, output_of, positive, program
from loadtest.figures import table
from loadtest.race.random_model import Dimensions, write_model
from loadtest.race.results import RaceResults
from loadtest.servers import ChildProcess, SlotwiseProcess, slotwise_server
from slotwise.models.resolve import resolve
from slotwise.placement import nvidia
from slotwise.placement.machine import GPU_HEADROOM_BYTES

# Rounding moves a quantized model's scores by hundredths of a nat, and a wrong cell by whole nats.
_MEAN_GAP_NATS = 0.1
_SOAK_S, _KILL_EVERY_S, _SOAK_CELLS = 30, 12, 16_384
# The race's likeliest winners. Its whole search of llama-server's settings would not fit the time.
_LLAMA_SETTINGS = ("-np CLIENTS -bs", "-np CLIENTS -kvu -bs", "-np CLIENTS")
# Kept back, to stop the race and write the reports.
_LAST_S = 20
_POLL_S = 0.1


class Finding(NamedTuple):
    passed: bool
    text: str


class OutOfTime(BaseException):
    """The alarm raises it anywhere, so no `except Exception` may catch it."""


class GpuCheck:
    def __init__(self, options: Namespace) -> None:
        self._options = options
        self._out: Path = options.out
        self._model = resolve(options.model) if options.model else self._out / "random-8b.gguf"
        if not self._model.exists():
            write_model(partial := self._model.with_suffix(".partial"), Dimensions())
            partial.rename(self._model)
        self._gpu_scores: list[float] = []

    def memory(self) -> Finding:
        """A runner is ready only after its proof, so the driver then sees its peak."""
        command = [sys.executable, "-m", "slotwise", "plan", self._model, "--json"]
        (self._out / "plan.json").write_bytes(plan := output_of("slotwise plan", command))
        gpus = [gpu for gpu in msgspec.json.decode(plan)["devices"][:-1] if gpu["layers"]]
        if not gpus:
            raise CannotRun("the plan uses no GPU. `slotwise plan` says why")
        planned = sum(
            gpu[f"{part}_bytes"] for gpu in gpus for part in ("weights", "pool", "compute")
        )
        _keep_to([gpu["name"] for gpu in gpus])
        before, began = _free_bytes(), time.monotonic()
        with self._serving("memory") as server:
            ready_s, restarts = time.monotonic() - began, server.metrics().count("restarts_total")
            allocated = server.endpoint.json("/api/ps")["models"][0]["size_vram"]
            self._gpu_scores = _scores(server)
            # CUDA's indexes need not be the driver's, so ours are the cards that lost the most.
            lost = sorted(before.get(card, free) - free for card, free in _free_bytes().items())
            taken = sum(lost[-len(gpus) :])
        split = ", ".join(f"{gpu['layers']} layers on {gpu['name']}" for gpu in gpus)
        driver = f"the driver saw {taken >> 20:,}" if before else "no NVIDIA driver to ask"
        # The driver also counts the CUDA context, which the plan found already made.
        bound = planned + 2 * GPU_HEADROOM_BYTES * len(gpus)
        return Finding(
            not restarts and abs(allocated - planned) <= 0.05 * planned and taken <= bound,
            f"{split}. Planned {planned >> 20:,} MiB, allocated {allocated >> 20:,}, {driver}. "
            f"Proved and ready in {ready_s:.1f} s, after {restarts} restarts",
        )

    def scores(self) -> Finding:
        if not self._gpu_scores:
            raise CannotRun("the GPU gave no scores")
        with self._serving("scores", "--gpu-layers", "0", "--kv-tokens", "4096") as server:
            gaps = [abs(a - b) for a, b in zip(self._gpu_scores, _scores(server), strict=True)]
        return Finding(
            fmean(gaps) <= _MEAN_GAP_NATS,
            f"{len(gaps):,} log-probabilities differ from the CPU's by {fmean(gaps):.1e} "
            f"on average, and {max(gaps):.1e} at most",
        )

    def overload(self) -> Finding:
        return self._soak("overload", "A load of four times the pool")

    def killed_runner(self) -> Finding:
        chaos = "--chaos", _KILL_EVERY_S, "--freeze-every", 0
        return self._soak("killed-runner", f"The same, with a kill every {_KILL_EVERY_S} s", *chaos)

    def race(self) -> Finding:
        options = self._options
        flags = ["loadtest.race", self._model, "--out", self._out / "race"]
        race = ["--size", "gpu", "--scale", options.scale, "--repeats", 1]
        race += ["--workloads", "unique", "fewshot", "docqa"]
        if options.llama_server:
            race += ["--llama-server", options.llama_server]
            race += [f"--llama-setting={setting}" for setting in _LLAMA_SETTINGS]
        runs_path = self._out / "race" / "runs.jsonl"
        earlier = len(RaceResults(runs_path).runs)
        try:
            passed = self._run("race", [*flags, *race])
            text = "See race/report.md" if passed else "See race.log"
        except OutOfTime:
            if not (runs := RaceResults(runs_path).runs[earlier:]):
                raise
            self._run("race-report", [*flags, "--report-only"])
            # A slow peer is no fault of slotwise's.
            passed = all(run.verdict != "failed" for run in runs)
            text = (
                f"Time ran out after {len(runs)} runs, so race/report.md is incomplete, and a peer "
                "may not have met its best setting. A larger --minutes runs them all"
            )
        return Finding(passed, text + ". It has no peer" * (not options.llama_server))

    def _soak(self, name: str, what: str, *flags: object) -> Finding:
        cells = max(1024, round(_SOAK_CELLS * self._options.scale))
        sizes = "--soak", _SOAK_S, "--kv-tokens", cells, "--replicas", 1
        logs = "--logs", self._out / name
        passed = self._run(name, ["loadtest", self._model, *sizes, *logs, *flags])
        return Finding(passed, f"{what}: see {name}.log")

    def _run(self, name: str, command: Sequence[object]) -> bool:
        with ChildProcess([sys.executable, "-m", *command], {}, self._out / f"{name}.log") as child:
            while child.alive:
                time.sleep(_POLL_S)
            return not child.popen.returncode

    @contextmanager
    def _serving(self, name: str, *flags: str) -> Iterator[SlotwiseProcess]:
        # One runner, as that is what `slotwise plan` describes.
        log = self._out / f"{name}.log"
        with slotwise_server(self._model, ["--replicas", "1", *flags], log) as server:
            yield server


def _keep_to(devices: list[str]) -> None:
    """Hides the other cards from every later child.

    A runner would put a CUDA context on each, and the race would give slotwise a replica on each.
    """
    if all(name.startswith("CUDA") for name in devices):
        listed = os.environ.get("CUDA_VISIBLE_DEVICES")
        indexes = sorted(int(name.removeprefix("CUDA")) for name in devices)
        entries = (listed.split(",")[index] if listed else str(index) for index in indexes)
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(entries)


def _free_bytes() -> dict[str, int]:
    cards = nvidia.visible(nvidia.cards(), None)
    return {uuid: card.free_bytes for uuid, card in cards.items() if card.free_bytes is not None}


def _scores(server: SlotwiseProcess) -> list[float]:
    """Of every token of the prompts, which go in one request so that they share batches."""
    body = {"prompt": PROMPTS, "echo": True, "logprobs": 0, "max_tokens": 0}
    reply = msgspec.json.decode(server.endpoint.fetch("/v1/completions", body, timeout_s=600))
    if "error" in reply:
        raise CannotRun(f"scoring failed: {reply['error']['message']}")
    return [
        score for choice in reply["choices"] for score in choice["logprobs"]["token_logprobs"][1:]
    ]


def _out_of_time(*_: object) -> None:
    raise OutOfTime


def main() -> int:
    options = _parse()
    os.environ.pop("SLOTWISE_API_KEY", None)  # the checks send no key
    options.out.mkdir(parents=True, exist_ok=True)
    signal.signal(signal.SIGALRM, _out_of_time)
    signal.alarm(max(1, round(60 * options.minutes) - _LAST_S))
    names = "memory", "scores", "overload", "killed_runner", "race"
    findings = dict.fromkeys(names, Finding(False, "Time ran out"))
    with suppress(OutOfTime):
        check = GpuCheck(options)
        for name in names:
            step: Callable[[], Finding] = getattr(check, name)
            try:
                findings[name] = step()
            except (CannotRun, *NETWORK_ERRORS) as error:
                if name == "memory":
                    raise
                findings[name] = Finding(False, " ".join(str(error).split()))
            print(f"{name}: {findings[name].text}", file=sys.stderr)
    signal.alarm(0)
    rows = [[name, "passed" if ok else "FAILED", text] for name, (ok, text) in findings.items()]
    (options.out / "report.md").write_text(report := table("Check|Result|Finding", rows) + "\n")
    print(report, end="")
    return int(not all(finding.passed for finding in findings.values()))


def _parse() -> Namespace:
    parser = ArgumentParser("python -m loadtest.gpu", description=__doc__, allow_abbrev=False)
    add, real = parser.add_argument, positive(float)
    add(
        "model", nargs="?", metavar="MODEL", help="by default, random weights in Llama-3-8B's shape"
    )
    add("--out", type=Path, required=True, metavar="FOLDER", help="for the report and the logs")
    add("--llama-server", type=program, metavar="PATH", help="the peer in the race")
    add("--minutes", type=real, default=10.0, help="the time within which it ends (10)")
    add("--scale", type=real, default=1.0, metavar="X", help="multiplies all counts, to rehearse")
    return parser.parse_args()


if __name__ == "__main__":
    sys.exit(exit_status("gpu", main))
