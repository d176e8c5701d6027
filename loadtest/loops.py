"""Measures the rule that ends loops: its false alarms on real files, and what it saves.

    python -m loadtest.loops files [FOLDER ...] [--megabytes 3]
    python -m loadtest.loops answers [--ctx 4096]

`files` reads each file as if a model had written it, by default those of Python's installation.
`answers` lets a model run on at temperature 0 with the rule off, and then finds where the rule
would have ended each answer.
"""

import argparse
import sysconfig
import time
from array import array
from collections.abc import Iterator
from pathlib import Path
from random import Random

import slotwise
from loadtest.command import exit_status, positive
from loadtest.figures import table
from slotwise.client.blocking import BlockingModel
from slotwise.engine.core.loops import LOOP_TOKENS
from slotwise.engine.core.sequence import Request, Sequence

# The rule's own length, and others beside it.
LENGTHS = sorted({256, 512, 1024, 2048, LOOP_TOKENS})
KINDS = {
    "Python": (".py",),
    "C": (".c", ".h"),
    "tables": (".csv", ".tsv"),
    "Markdown, text": (".md", ".rst", ".txt"),
    "JSON": (".json", ".jsonl"),
}
# No answer is longer, and a shorter file could hardly trip the rule.
MAX_CHARS, MIN_BYTES = 30_000, 1000
TASKS = (
    "Write a long story about {}.",
    "List 100 facts about {}.",
    "Write a song about {}.",
    "Write a long Python program about {}.",
    "Make a large Markdown table about {}.",
    "List as many words as you can about {}.",
)
TOPICS = "the sea", "trains", "a lost key", "cheese"


def ended_at(ids: list[int], loop_tokens: int) -> int | None:
    """How many of these tokens an answer gets before the engine ends it, if it does."""
    request = Request(id=0, prompt=array("i", [0]), window=len(ids) + 2, loop_tokens=loop_tokens)
    sequence = Sequence(request)
    for token in ids:
        sequence.append(token, stops=False)
        if sequence.finish_reason:
            return len(sequence.output)
    return None


def sampled_texts(paths: list[Path], chars: float) -> Iterator[tuple[Path, str]]:
    for path in Random(0).sample(paths, len(paths)):
        if chars > 0 and path.is_file() and path.stat().st_size >= MIN_BYTES:
            with path.open(encoding="utf-8", errors="replace") as file:
                text = file.read(MAX_CHARS)
            chars -= len(text)
            yield path, text


def measure_files(model: BlockingModel, folders: list[Path], megabytes: float) -> None:
    paths = sorted({path for folder in folders for path in folder.rglob("*")})
    rows, alarms = [], []
    for kind, suffixes in KINDS.items():
        files = tokens = 0
        ended = dict.fromkeys(LENGTHS, 0)
        of_kind = [path for path in paths if path.suffix in suffixes]
        for path, text in sampled_texts(of_kind, megabytes * 1e6):
            ids = model.tokenize(text, raw=True)
            files, tokens = files + 1, tokens + len(ids)
            for length in LENGTHS:
                # What a short loop does not end, no longer one does.
                if (at := ended_at(ids, length)) is None:
                    break
                ended[length] += 1
                if length == LOOP_TOKENS:
                    alarms.append(f"{path}: {model.detokenize(ids[at - 40 : at])!r}")
        rows.append([kind, f"{files:,}", f"{tokens:,}", *map(str, ended.values())])
    print(table("Kind|Files|Tokens|" + "|".join(f"Ended at {n}" for n in LENGTHS), rows))
    print(*alarms, sep="\n")


def measure_answers(model: BlockingModel) -> None:
    prompts = [task.format(topic) for topic in TOPICS for task in TASKS]
    answers = [each.choices[0] for each in model.map(prompts, temperature=0, stop_loops=False)]
    endless = [each.tokens for each in answers if each.finish_reason == "length"]
    whole = [each.tokens for each in answers if each.finish_reason == "stop"]
    total, rows = sum(len(each.tokens) for each in answers), []
    for length in LENGTHS:
        began_s = time.process_time()
        ends = [(len(ids), at) for ids in endless if (at := ended_at(ids, length))]
        wrong = sum(ended_at(ids, length) is not None for ids in whole)
        saved = sum(count - at for count, at in ends)
        cost_us = (time.process_time() - began_s) * 1e6 / (total - saved)
        caught = f"{len(ends)} of {len(endless)}"
        share = f"{saved / total:.0%}"
        rows.append([str(length), caught, f"{wrong} of {len(whole)}", share, f"{cost_us:.2f}"])
    print(f"{len(answers)} answers, {total:,} tokens, window {model.info.window:,}")
    print(table("Loop|Endless caught|Whole answers ended|Tokens saved|µs to append", rows))
    for ids in endless:
        if not ended_at(ids, LOOP_TOKENS):
            print(f"Missed: {model.detokenize(ids[-60:])!r}")


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m loadtest.loops", description=__doc__)
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.add_argument("what", choices=["files", "answers"])
    parser.add_argument("folders", nargs="*", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--megabytes", type=positive(float), default=3, help="of each kind")
    parser.add_argument("--ctx", type=positive(int), default=4096)
    parser.add_argument("--threads", type=positive(int))
    flags = parser.parse_intermixed_args()
    with slotwise.open(flags.model, ctx=flags.ctx, threads=flags.threads) as model:
        if flags.what == "answers":
            measure_answers(model)
        else:
            own = [Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib", "include")]
            measure_files(model, flags.folders or own, flags.megabytes)
    return 0


if __name__ == "__main__":
    raise SystemExit(exit_status("loadtest.loops", main))
