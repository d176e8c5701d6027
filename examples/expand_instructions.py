"""Grows a few seed tasks into many new instructions, answers them, and prints JSONL.

Each line of the seed file has an `instruction`, as in Self-Instruct, or a `question`.
"""

import argparse
import json
import random
import sys
from collections.abc import Iterator
from difflib import get_close_matches
from itertools import islice
from pathlib import Path
from typing import Annotated

from msgspec import Meta, Struct

import slotwise

SEEDS = Path(__file__).parent / "data" / "seed_tasks.jsonl"
ASK = "Write one new task that someone might give to an assistant. Reply in JSON."
# A model that only repeats itself must not keep the program running for ever.
TRIES_PER_TASK = 4


class NewTask(Struct):
    instruction: Annotated[str, Meta(min_length=20, max_length=300)]


def read_seeds(path: Path) -> Iterator[str]:
    for line in filter(str.strip, path.read_text("utf-8-sig").split("\n")):
        row = json.loads(line)
        instance = (row.get("instances") or [{}])[0]
        yield f"{row.get('instruction') or row['question']} {instance.get('input', '')}".strip()


def chats(pool: list[str], rng: random.Random) -> Iterator[list[dict[str, str]]]:
    """Endless. Each shows three tasks as the model's own earlier replies."""
    ask = {"role": "user", "content": ASK}
    while True:
        chat = [ask]
        for task in rng.sample(pool, min(3, len(pool))):
            chat += [{"role": "assistant", "content": json.dumps({"instruction": task})}, ask]
        yield chat


def new_tasks(model: slotwise.BlockingModel, seeds: list[str], count: int, seed: int) -> list[str]:
    found: list[str] = []
    prompts = islice(chats(seeds, random.Random(seed)), count * TRIES_PER_TASK)
    for answer in model.map(prompts, schema=NewTask, temperature=1.0, max_tokens=320, seed=seed):
        if answer.error:
            continue
        task = answer.parsed.instruction.strip()
        if not get_close_matches(task, seeds + found, n=1, cutoff=0.7):
            found.append(task)
        if len(found) == count:
            break  # This cancels the requests in flight.
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--input", type=Path, default=SEEDS, help="seed tasks, as JSONL")
    parser.add_argument("--limit", type=int, default=8, help="how many tasks to make")
    parser.add_argument("--max-tokens", type=int, default=256, help="for each response")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--threads", type=int)
    args = parser.parse_args()

    seeds = list(read_seeds(args.input))
    with slotwise.open(args.model, threads=args.threads) as model:
        tasks = new_tasks(model, seeds, args.limit, args.seed)
        answers = model.map(tasks, max_tokens=args.max_tokens, seed=args.seed)
        for task, answer in zip(tasks, answers, strict=True):
            ending = answer.choices[0].finish_reason
            row = {"instruction": task, "response": answer.text, "finish_reason": ending}
            print(json.dumps(row), flush=True)
    print(f"Made {len(tasks)} tasks from {len(seeds)} seeds.", file=sys.stderr)


if __name__ == "__main__":
    main()
