"""Counts the wrong drops and the missed copies of `dedupe`, on the pairs in pairs.toml.

    python -m loadtest.dedupe_pairs MODEL... [--thresholds 0.95 0.85] [--show]

Each pair is judged alone.
"""

import argparse
import tomllib
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import slotwise

THRESHOLDS = [0.95, 0.85]


class Pair(NamedTuple):
    group: str
    is_copy: bool
    texts: list[str]


def read_pairs() -> Iterator[Pair]:
    groups = tomllib.loads(Path(__file__).with_name("pairs.toml").read_text("utf-8"))
    passages = groups.pop("passages")
    for group, labels in groups.items():
        for label, lines in labels.items():
            for line in lines.splitlines():
                yield Pair(group, label == "copies", line.format(**passages).split(" ~ "))


def is_dropped(model: slotwise.BlockingModel, pair: Pair, thresholds: list[float]) -> list[bool]:
    rows = [{"text": text} for text in pair.texts]
    with TemporaryDirectory() as folder:
        output = Path(folder, "kept.jsonl")
        return [
            len(model.dedupe(rows, column="text", output=output, threshold=at, progress=False)) == 1
            for at in thresholds
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description="Count dedupe's mistakes on labelled pairs.")
    parser.add_argument("models", nargs="+")
    parser.add_argument("--thresholds", nargs="+", type=float, default=THRESHOLDS)
    parser.add_argument("--show", action="store_true", help="Print each mistake.")
    flags, pairs = parser.parse_args(), list(read_pairs())
    for name in flags.models:
        with slotwise.open(name) as model:
            verdicts = [is_dropped(model, pair, flags.thresholds) for pair in pairs]
        for threshold, dropped in zip(flags.thresholds, zip(*verdicts, strict=True), strict=True):
            print(f"{name} at {threshold}")
            wrong = [pair for pair, it in zip(pairs, dropped, strict=True) if it != pair.is_copy]
            for group in dict.fromkeys(pair.group for pair in pairs):
                drops, misses = (
                    "/".join(str(sum(p[:2] == (group, label) for p in of)) for of in (wrong, pairs))
                    for label in (False, True)
                )
                print(f"  {group:<16} wrong drops {drops:>6}   missed copies {misses:>6}")
            for pair in wrong if flags.show else []:
                print("  missed" if pair.is_copy else "  dropped", [t[-60:] for t in pair.texts])


if __name__ == "__main__":
    main()
