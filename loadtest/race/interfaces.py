"""python -m loadtest.race.interfaces MODEL: times batch, map and embeddings on both kernels."""

import json
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from random import Random
from statistics import median
from time import perf_counter
from typing import Final, Literal

import slotwise
from loadtest.command import CannotRun, excerpt, exit_status, output_of, positive
from loadtest.figures import TIMES, median_and_range, table
from loadtest.prompts import Corpus, LoadRequest, read_text
from loadtest.race.contenders import parser_for, prepare
from loadtest.race.workloads import WorkloadShape, draw_requests
from loadtest.servers import slotwise_server

_KERNELS: Final = ("auto", "ggml")
# One call takes one limit, so all answers have the same length.
_PROMPTS = WorkloadShape(1, 64, (40, 200), (64, 64))
_EMBEDDED = {
    "short": WorkloadShape(1, 128, (10, 30), (0, 0)),
    "long": WorkloadShape(1, 4, (500, 1000), (0, 0)),
}
_WARM_UP = "Hello"
_TIMEOUT_S = 1800

# A job's name, and its tokens a second.
Rates = Iterator[tuple[str, float]]


@dataclass(frozen=True)
class InterfaceJobs:
    model: str
    threads: int
    prompts: list[str]
    max_tokens: int
    embedded: dict[str, list[LoadRequest]]
    scratch: Path

    def rates(self, kernels: Literal["auto", "ggml"]) -> Rates:
        flags = [f"--threads={self.threads}", f"--kernels={kernels}"]
        yield "`slotwise batch`, with loading", self._batch(flags)
        with slotwise.open(self.model, threads=self.threads, kernels=kernels) as model:
            model.generate(_WARM_UP, raw=True, max_tokens=4)
            began = perf_counter()
            answers = model.map(
                self.prompts, raw=True, max_tokens=self.max_tokens, ignore_eos=True, seed=0
            )
            made = sum(answer.completion_tokens for answer in answers)
            yield "`model.map`", made / (perf_counter() - began)
            yield from self._embed("`model.embed`", model.embed)
        with slotwise_server(self.model, flags, self.scratch / "server.log") as server:

            def post(texts: list[str]) -> None:
                body = {"input": texts, "encoding_format": "base64"}
                reply = server.endpoint.fetch("/v1/embeddings", body, _TIMEOUT_S)
                if len(json.loads(reply).get("data", ())) != len(texts):
                    raise CannotRun(f"/v1/embeddings answered {excerpt(reply)}")

            yield from self._embed("`/v1/embeddings`", post)

    def _batch(self, flags: Sequence[str]) -> float:
        source, target = self.scratch / "prompts.jsonl", self.scratch / "answers.jsonl"
        source.write_text("".join(json.dumps({"prompt": text}) + "\n" for text in self.prompts))
        command = [sys.executable, "-m", "slotwise", "batch", self.model, str(source), *flags]
        command += ["-o", str(target), "--overwrite", "--raw", "--ignore-eos", "--seed=0"]
        began = perf_counter()
        output_of("slotwise batch", [*command, f"--max-tokens={self.max_tokens}"])
        took_s = perf_counter() - began
        rows = map(json.loads, target.read_bytes().splitlines())
        return sum(int(row["usage"]["completion_tokens"]) for row in rows) / took_s

    def _embed(self, name: str, embed: Callable[[list[str]], object]) -> Rates:
        embed([_WARM_UP])
        for length, texts in self.embedded.items():
            began = perf_counter()
            embed([text.prompt for text in texts])
            took_s = perf_counter() - began
            yield f"{name}, {length} texts", sum(len(text.tokens) for text in texts) / took_s


def compare(model: Path, threads: int, scale: float, repeats: int) -> str:
    corpus, rng, taken = Corpus(model, read_text([])), Random(0), set[int]()
    requests = draw_requests(corpus, _PROMPTS.scaled(scale), rng, taken)
    prompts = [request.prompt for request in requests]
    embedded = {
        length: draw_requests(corpus, shape.scaled(scale), rng, taken)
        for length, shape in _EMBEDDED.items()
    }
    rates = defaultdict[str, dict[str, list[float]]](lambda: {name: [] for name in _KERNELS})
    with tempfile.TemporaryDirectory(prefix="interfaces-") as scratch:
        jobs = InterfaceJobs(
            str(model), threads, prompts, requests[0].max_tokens, embedded, Path(scratch)
        )
        for kernels in _KERNELS * repeats:
            for job, rate in jobs.rates(kernels):
                print(f"{kernels}: {job}: {rate:,.1f} tokens a second", file=sys.stderr)
                rates[job][kernels].append(rate)
    rows = []
    for job, runs in rates.items():
        ratio = median(runs["auto"]) / median(runs["ggml"])
        rows.append([job, *map(median_and_range, runs.values()), f"{ratio:.2f}{TIMES}"])
    return table("Tokens/s|`--kernels auto`|`--kernels ggml`|Ratio", rows)


def main() -> int:
    parser = parser_for("loadtest.race.interfaces", "Time batch, map and embeddings.")
    parser.add_argument("--repeats", type=positive(int), default=3, metavar="N", help="of each (3)")
    prepare(options := parser.parse_args())
    print(compare(options.model, options.threads, options.scale, options.repeats))
    return 0


if __name__ == "__main__":
    sys.exit(exit_status("interfaces", main))
