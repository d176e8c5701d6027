"""Compares slotwise's log-probabilities and embeddings with llama-server's on one GGUF."""

import argparse
import math
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from random import Random
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple
from uuid import uuid4

from loadtest.client import Endpoint
from loadtest.command import CannotRun, exit_status
from loadtest.figures import table
from loadtest.prompts import prose
from loadtest.servers import ServerProcess, llama_server, slotwise_server

PROMPTS = [prose(Random(length), length).strip() for length in range(20, 740, 60)]
POSITIONS = 4
TOP = 10
_CELLS = "4096"
_OTHER_BATCH = "4"
# Embedding models have short contexts, and a tiny one takes a token for each letter.
_EMBEDDED_CHARACTERS = 120


class ScoredPosition(NamedTuple):
    chosen: bytes
    top: dict[bytes, float]


def score_gaps(reference: Sequence[ScoredPosition], other: Sequence[ScoredPosition]) -> list[float]:
    """Stops after the first differing choice, since the contexts differ from there on."""
    gaps = []
    for ours, theirs in zip(reference, other, strict=True):
        for one, another in (ours.top, theirs.top), (theirs.top, ours.top):
            # A token that a list lacks scores at most as much as that list's last.
            last = min(another.values())
            gaps += [max(0.0, one[token] - last) for token in one.keys() - another.keys()]
        gaps += [abs(ours.top[t] - theirs.top[t]) for t in ours.top.keys() & theirs.top.keys()]
        if ours.chosen != theirs.chosen:
            break
    return gaps


def cosine_gap(a: Sequence[float], b: Sequence[float]) -> list[float]:
    dot = math.fsum(x * y for x, y in zip(a, b, strict=True))
    return [abs(1 - dot / (math.hypot(*a) * math.hypot(*b)))]


def _post(endpoint: Endpoint, path: str, body: object) -> Any:
    reply = endpoint.json(path, body)
    if "error" in reply:
        raise CannotRun(f"{path} failed: {reply['error']}")
    return reply


def _scores(endpoint: Endpoint, prompt: str) -> list[ScoredPosition]:
    # llama-server gives no scores for a token that ends inside a character, so the answer is
    # held to the prompt's own tokens. Both servers score before the bias.
    allowed = set(_post(endpoint, "/tokenize", {"content": prompt})["tokens"])
    body = {
        "messages": [{"role": "user", "content": prompt}],
        "max_tokens": POSITIONS,
        "temperature": 0,
        "logit_bias": {str(token): 100 for token in allowed},
        "logprobs": True,
        "top_logprobs": TOP,
        "cache_prompt": False,
        "cache_salt": uuid4().hex,
    }
    tokens = _post(endpoint, "/v1/chat/completions", body)["choices"][0]["logprobs"]["content"]
    return [
        ScoredPosition(
            bytes(t["bytes"]), {bytes(o["bytes"]): o["logprob"] for o in t["top_logprobs"]}
        )
        for t in tokens
    ]


def _vector(endpoint: Endpoint, prompt: str) -> list[float]:
    reply = _post(endpoint, "/v1/embeddings", {"input": prompt[:_EMBEDDED_CHARACTERS]})
    return list(reply["data"][0]["embedding"])


def _compare(args: argparse.Namespace, embeddings: bool, log: Path) -> float:
    """Prints the rows of one measure, and gives slotwise's largest difference."""
    what = "1 - cosine" if embeddings else "log-probability"
    question = _vector if embeddings else _scores
    measure: Callable[[Any, Any], list[float]] = cosine_gap if embeddings else score_gaps

    def ask(server: ServerProcess, clients: int) -> list[Any]:
        with ThreadPoolExecutor(clients) as pool:
            return list(pool.map(partial(question, server.endpoint), PROMPTS))

    def ask_peer(*flags: str) -> list[Any]:
        flags = ("-t", str(args.threads), *flags, "-c", _CELLS, "-np", "1", "--special")
        with llama_server(args.llama_server, args.model, flags, log) as peer:
            return ask(peer, 1)

    def report(who: str, answers: list[Any]) -> float:
        gaps = [gap for pair in zip(reference, answers, strict=True) for gap in measure(*pair)]
        print(
            f"| {what} | {who} | {len(gaps)} | {max(gaps):.1e} | {median(gaps):.1e} |", flush=True
        )
        return max(gaps)

    pooling = ["--pooling", args.pooling] if args.pooling else []
    reference = ask_peer("--embeddings", *pooling) if embeddings else ask_peer()
    flags = ["--threads", str(args.threads), "--kv-tokens", _CELLS]
    # On the same kernels, a difference is the scheduler's and not rounding.
    with slotwise_server(args.model, [*flags, "--kernels", "ggml"], log) as ours:
        alone = report("slotwise, one at a time", ask(ours, 1))
        together = report("slotwise, all at once", ask(ours, len(PROMPTS)))
    # An input to embed must fit in one batch, so only scores have this noise floor.
    if not embeddings:
        report(f"llama-server, -ub {_OTHER_BATCH}", ask_peer("-ub", _OTHER_BATCH))
    return max(alone, together)


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m loadtest.agreement", description=__doc__)
    parser.add_argument("model", type=Path, help="a GGUF file")
    parser.add_argument("--llama-server", type=Path, required=True, metavar="PATH")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--only", choices=("scores", "embeddings"))
    parser.add_argument("--pooling", choices=("mean",), help="for a model with none of its own")
    parser.add_argument("--score-tolerance", type=float, default=1e-3, metavar="NATS")
    parser.add_argument("--cosine-tolerance", type=float, default=1e-8, metavar="GAP")
    return parser.parse_args()


def main() -> int:
    args = _arguments()
    print(table("Difference in|llama-server against|Values|Largest|Median", []))
    status = 0
    with TemporaryDirectory() as scratch:
        for name, limit in ("scores", args.score_tolerance), ("embeddings", args.cosine_tolerance):
            if args.only in (None, name):
                largest = _compare(args, name == "embeddings", Path(scratch, "log"))
                if not largest <= limit:
                    print(f"{name} differ by {largest:.1e}, more than {limit:g}", file=sys.stderr)
                    status = 1
    return status


if __name__ == "__main__":
    sys.exit(exit_status("agreement", main))
