"""Builds the workloads in a child that sees no GPU, where libllama would take some memory."""

import sys
from collections.abc import Sequence
from pathlib import Path
from random import Random

import msgspec

from loadtest.command import exit_status, output_of
from loadtest.prompts import Corpus, LoadRequest, read_text
from loadtest.race.workloads import MAIN, Workload, WorkloadShape, build

WORKLOADS = (*MAIN, "wide")
_WIDE = WorkloadShape(1024, 2048, (128, 128), (128, 128))
# The text has too few different first tokens for so many prompts, so they may share two or three.
_DISTINCT_WITHIN = 4


def build_workloads(model: Path, scale: float, names: Sequence[str]) -> dict[str, Workload]:
    command = [sys.executable, "-m", "loadtest.gpu.prompts", model, scale, *names]
    packed = output_of("making the prompts", command, {"CUDA_VISIBLE_DEVICES": ""})
    return msgspec.msgpack.decode(packed, type=dict[str, Workload])


def _wide(corpus: Corpus, scale: float) -> Workload:
    shape, rng = _WIDE.scaled(scale), Random("wide")
    by_opening: dict[tuple[int, ...], LoadRequest] = {}
    while len(by_opening) < shape.requests:
        prompt = corpus.passage(rng, max(shape.own[0], _DISTINCT_WITHIN), set())
        request = LoadRequest(0, prompt.text, shape.output[0], tokens=prompt.tokens)
        by_opening.setdefault(prompt.tokens[:_DISTINCT_WITHIN], request)
    return Workload("wide", shape.clients, list(by_opening.values()), request)


def _main() -> int:
    corpus, scale = Corpus(Path(sys.argv[1]), read_text([])), float(sys.argv[2])
    workloads = {
        name: _wide(corpus, scale) if name == "wide" else build(name, corpus, "gpu", scale, seed=0)
        for name in sys.argv[3:]
    }
    sys.stdout.buffer.write(msgspec.msgpack.encode(workloads))
    return 0


if __name__ == "__main__":
    sys.exit(exit_status("prompts", _main))
