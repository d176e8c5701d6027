"""Samples several solutions to each maths problem, and prints the right ones as JSONL.

Each line of the input has a `question` and an `answer`: a number, or as in GSM8K, a worked
solution that ends with `#### number`.
"""

import argparse
import json
import sys
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Annotated

from msgspec import Meta, Struct

import slotwise

PROBLEMS = Path(__file__).parent / "data" / "maths.jsonl"
SYSTEM = """Solve the problem step by step. Reply in JSON. For "What is 2 times 5, plus 1?" reply:
{"working": "2 * 5 = 10, and 10 + 1 = 11.", "answer": 11}"""


class Solution(Struct):
    # Fields are written in this order, so the answer can follow from the working.
    working: Annotated[str, Meta(min_length=1, max_length=600)]
    answer: float


def read_problems(path: Path) -> Iterator[tuple[str, float]]:
    with path.open(encoding="utf-8-sig") as lines:
        for row in map(json.loads, filter(str.strip, lines)):
            yield row["question"], float(str(row["answer"]).rpartition("####")[2].replace(",", ""))


def right_workings(answer: slotwise.Answer[Solution], truth: float) -> list[str]:
    solutions = [choice.parsed for choice in answer.choices if not choice.error]
    return sorted({solution.working for solution in solutions if solution.answer == truth})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--input", type=Path, default=PROBLEMS, help="problems, as JSONL")
    parser.add_argument("--limit", type=int, help="how many problems to read")
    parser.add_argument("-n", type=int, default=8, help="solutions to sample for each problem")
    parser.add_argument("--max-tokens", type=int, default=320, help="for each solution")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--threads", type=int)
    args = parser.parse_args()

    problems = list(islice(read_problems(args.input), args.limit))
    solved = kept = 0
    with slotwise.open(args.model, threads=args.threads) as model:
        # The n choices of a problem share one prefill, and all problems share the system prompt.
        answers = model.map(
            (question for question, _ in problems),
            system=SYSTEM,
            schema=Solution,
            n=args.n,
            max_tokens=args.max_tokens,
            seed=args.seed,
            return_exceptions=True,
        )
        for (question, truth), answer in zip(problems, answers, strict=True):
            if isinstance(answer, slotwise.PromptError):
                print(answer, file=sys.stderr)
                continue
            workings = right_workings(answer, truth)
            solved += bool(workings)
            kept += len(workings)
            for working in workings:
                row = {"question": question, "working": working, "answer": truth}
                print(json.dumps(row), flush=True)
    print(f"Kept {kept} solutions to {solved} of {len(problems)} problems.", file=sys.stderr)


if __name__ == "__main__":
    main()
