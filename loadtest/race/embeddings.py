"""python -m loadtest.race.embeddings: races embedding and reranking, on short and long texts.

slotwise and llama-server get the same GGUF files and the same requests. llama-server first tries
each of its settings on a part of every workload, and then runs on the best for that workload.
sentence-transformers runs the original weights, and is the reference for accuracy.
"""

import base64
import shlex
import sys
import tempfile
from argparse import ArgumentParser, Namespace
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain
from pathlib import Path
from random import Random
from statistics import median
from time import perf_counter
from typing import Any, NamedTuple

import msgspec
import numpy as np

import slotwise
from loadtest.client import Endpoint
from loadtest.command import CannotRun, excerpt, exit_status, ignore_variables, output_of, positive
from loadtest.figures import DASH, TIMES, median_and_range, table
from loadtest.prompts import read_text
from loadtest.servers import llama_server, slotwise_server
from slotwise.models.resolve import resolve
from slotwise.placement.host import usable_cores

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
# Its batch must hold the longest text, which has under 256 tokens.
LLAMA_SETTINGS = [
    f"-fa {flash} -np {slots} -c {slots * 512} -b {tokens} -ub {tokens}"
    for flash in ("on", "off")
    for slots, tokens in ((8, 256), (32, 512), (32, 2048))
]
_CLIENTS = 4
# For each length: the requests, the texts in one, and the least and most characters in a text.
_SHAPES = {"short": (20, 32, 40, 140), "long": (8, 8, 600, 900)}
_QUERY_CHARACTERS = 30, 60
_TIMEOUT_S = 600
_LLAMA, _REFERENCE = "llama-server", "sentence-transformers"


class TextGroup(NamedTuple):
    """One request's texts. With a query, they are its documents."""

    texts: list[str]
    query: str | None


class TextWorkload(NamedTuple):
    name: str
    reranks: bool
    groups: list[TextGroup]

    @property
    def inputs(self) -> int:
        return sum(len(group.texts) for group in self.groups)


class Lap(NamedTuple):
    workload: str
    inputs_per_s: float
    # A vector or a score for each input, in their order.
    outputs: list[Any]


# Takes the groups of a workload, and gives all their outputs.
Answer = Callable[[list[TextGroup]], Iterable[Any]]


def draw_workloads(scale: float) -> list[TextWorkload]:
    rng, words = Random(0), read_text([]).split()

    def passage(least: int, most: int) -> str:
        """Of plain words, so that the longest stays within a window of 256 tokens."""
        start, length = rng.randrange(len(words) - most), rng.randint(least, most)
        plain = (word for word in words[start : start + most] if word.rstrip(".,").isalpha())
        return " ".join(plain)[:length].rpartition(" ")[0]

    return [
        TextWorkload(
            f"{task}, {length}",
            task == "rerank",
            [
                TextGroup(
                    [passage(*characters) for _ in range(texts)],
                    passage(*_QUERY_CHARACTERS) if task == "rerank" else None,
                )
                for _ in range(max(1, round(requests * scale)))
            ],
        )
        for task in ("embed", "rerank")
        for length, (requests, texts, *characters) in _SHAPES.items()
    ]


def _laps(workloads: Iterable[TextWorkload], answer: Answer) -> Iterator[Lap]:
    for workload in workloads:
        texts, query = workload.groups[0]
        list(answer([TextGroup([f"{text[:-4]} up" for text in texts[:4]], query)]))
        began = perf_counter()
        outputs = list(answer(workload.groups))
        took_s = perf_counter() - began
        if len(outputs) != workload.inputs:
            raise CannotRun(f"{len(outputs)} answers came for {workload.inputs} inputs")
        yield Lap(workload.name, workload.inputs / took_s, outputs)


def _over_http(endpoint: Endpoint, groups: list[TextGroup]) -> Iterable[Any]:
    def post(path: str, body: object, key: str) -> list[Any]:
        reply = endpoint.fetch(path, body, _TIMEOUT_S)
        if key not in (decoded := msgspec.json.decode(reply)):
            raise CannotRun(f"{path} answered {excerpt(reply)}")
        return sorted(decoded[key], key=lambda entry: entry["index"])

    def ask(group: TextGroup) -> list[Any]:
        if group.query is not None:
            results = post(
                "/v1/rerank", {"query": group.query, "documents": group.texts}, "results"
            )
            return [result["relevance_score"] for result in results]
        data = post("/v1/embeddings", {"input": group.texts, "encoding_format": "base64"}, "data")
        return [np.frombuffer(base64.b64decode(entry["embedding"]), "<f4") for entry in data]

    with ThreadPoolExecutor(_CLIENTS) as clients:
        return chain.from_iterable(list(clients.map(ask, groups)))


def _in_python(model: slotwise.BlockingModel, groups: list[TextGroup]) -> Iterator[Any]:
    if groups[0].query is None:
        yield from model.embed([text for group in groups for text in group.texts])
        return
    for texts, query in groups:
        ranked = model.rerank(query or "", texts)
        yield from (each.score for each in sorted(ranked, key=lambda each: each.index))


class EmbeddingRace:
    def __init__(self, options: Namespace, scratch: Path) -> None:
        self._options, self._scratch, self._log = options, scratch, scratch / "server.log"
        self._workloads = draw_workloads(options.scale)
        names = {False: options.embedder, True: options.reranker}
        self._files = {reranks: resolve(name).absolute() for reranks, name in names.items()}
        # By workload, and the laps then by contender.
        self._settings: dict[str, str] = {}
        self._laps = defaultdict[str, dict[str, list[Lap]]](lambda: defaultdict(list))

    def run(self) -> None:
        options = self._options
        if options.llama_server:
            self._scout()
        for _ in range(options.repeats):
            for reranks, file in self._files.items():
                workloads = [each for each in self._workloads if each.reranks == reranks]
                with slotwise_server(file, [f"--threads={options.threads}"], self._log) as server:
                    answer = partial(_over_http, server.endpoint)
                    self._record("slotwise, HTTP", _laps(workloads, answer))
                with slotwise.open(file, threads=options.threads) as model:
                    self._record("slotwise, Python", _laps(workloads, partial(_in_python, model)))
                for each in workloads if options.llama_server else ():
                    self._record(_LLAMA, self._llama([each], self._settings[each.name]))
        if options.sentence_transformers:
            self._record(_REFERENCE, self._reference())

    def report(self) -> str:
        rows = []
        for workload in self._workloads:
            by_contender = self._laps[workload.name]
            rates = {
                name: [lap.inputs_per_s for lap in laps] for name, laps in by_contender.items()
            }
            for name, laps in by_contender.items():
                ratio = error = DASH
                if _LLAMA in rates:
                    ratio = f"{median(rates[name]) / median(rates[_LLAMA]):.2f}{TIMES}"
                if name != _REFERENCE and _REFERENCE in rates:
                    error = _agreement(laps[0].outputs, by_contender[_REFERENCE][0].outputs)
                label = f"{name} `{self._settings[workload.name]}`" if name == _LLAMA else name
                rows.append([workload.name, label, median_and_range(rates[name]), ratio, error])
        return table("Workload|Contender|Inputs/s|To llama-server|Beside the reference", rows)

    def _scout(self) -> None:
        best = defaultdict[str, float](float)
        for setting in self._options.llama_setting or LLAMA_SETTINGS:
            for reranks in self._files:
                parts = [
                    each._replace(groups=each.groups[:_CLIENTS])
                    for each in self._workloads
                    if each.reranks == reranks
                ]
                for name, rate, _ in self._llama(parts, setting):
                    print(f"{name}: trying {setting}: {rate:,.1f} a second", file=sys.stderr)
                    if rate > best[name]:
                        best[name], self._settings[name] = rate, setting

    def _llama(self, workloads: Sequence[TextWorkload], setting: str) -> Iterator[Lap]:
        options, reranks = self._options, workloads[0].reranks
        task = "--reranking" if reranks else "--embeddings"
        flags = shlex.split(f"{task} -t {options.threads} -tb {options.threads} {setting}")
        with llama_server(options.llama_server, self._files[reranks], flags, self._log) as server:
            yield from _laps(workloads, partial(_over_http, server.endpoint))

    def _reference(self) -> list[Lap]:
        options, job = self._options, self._scratch / "job.json"
        shared = ("embedder", "reranker", "threads", "repeats")
        settings = {name: getattr(options, name) for name in shared}
        job.write_bytes(msgspec.json.encode(settings | {"workloads": self._workloads}))
        script, laps = Path(__file__).with_name("reference_encoder.py"), self._scratch / "laps.json"
        # -I keeps our modules, and PYTHONPATH, out of that environment.
        output_of(_REFERENCE, [options.sentence_transformers, "-I", script, job, laps])
        return msgspec.json.decode(laps.read_bytes(), type=list[Lap])

    def _record(self, contender: str, laps: Iterable[Lap]) -> None:
        for lap in laps:
            print(f"{lap.workload}: {contender}: {lap.inputs_per_s:,.1f} a second", file=sys.stderr)
            self._laps[lap.workload][contender].append(lap)


def _agreement(outputs: list[Any], reference: list[Any]) -> str:
    found, wanted = np.array(outputs, np.float64), np.array(reference, np.float64)
    if found.ndim == 1:
        gaps = np.abs(found - wanted)
        return f"scores differ by {gaps.mean():.3f}, and at most {gaps.max():.3f}"
    lengths = np.linalg.norm(found, axis=1) * np.linalg.norm(wanted, axis=1)
    return f"cosine at least {((found * wanted).sum(axis=1) / lengths).min():.5f}"


def main() -> int:
    description = "Race embedding and reranking. A peer whose flag is left out does not run."
    parser = ArgumentParser(
        "python -m loadtest.race.embeddings", description=description, allow_abbrev=False
    )
    add, count, real = parser.add_argument, positive(int), positive(float)
    add("--embedder", default=EMBEDDER, metavar="MODEL", help="(%(default)s)")
    add("--reranker", default=RERANKER, metavar="MODEL", help="(%(default)s)")
    add("--llama-server", type=Path, metavar="PROGRAM")
    add("--llama-setting", action="append", metavar="FLAGS", help="tried in place of the usual")
    add("--sentence-transformers", type=Path, metavar="PYTHON", help="an environment that has it")
    add("--threads", type=count, default=usable_cores(), metavar="N", help="for all (%(default)s)")
    add("--scale", type=real, default=1.0, metavar="X", help="multiplies the number of requests")
    add("--repeats", type=count, default=3, metavar="N", help="of each (3)")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="embeddings-") as scratch:
        race = EmbeddingRace(options, Path(scratch))
        ignore_variables("SLOTWISE_", "LLAMA_ARG_")
        race.run()
    print(race.report())
    return 0


if __name__ == "__main__":
    sys.exit(exit_status("embeddings", main))
