"""A finished row, as it appears in the output."""

from dataclasses import dataclass
from typing import Any

import msgspec

from slotwise.jobs.recipe import Recipe
from slotwise.jobs.rows import Row, RowError
from slotwise.supervisor.answer import Answer

RESERVED_COLUMNS = ("choice", "finish_reason", "usage", "error")

_encoder = msgspec.json.Encoder()


@dataclass(frozen=True)
class Result:
    row: Row
    attempt: int
    lines: bytes
    prompt_tokens: int = 0
    completion_tokens: int = 0
    cause: str | None = None
    error: str | None = None


def answered(recipe: Recipe, row: Row, attempt: int, answer: Answer) -> Result:
    choices = [
        {
            recipe.output_column: choice.text,
            "finish_reason": choice.finish_reason,
            "usage": {
                "prompt_tokens": answer.prompt_tokens,
                "completion_tokens": len(choice.tokens),
                "truncated_tokens": answer.truncated_tokens,
                "shifts": choice.shifts,
            },
            "error": None,
        }
        for choice in answer.choices
    ]
    lines = _lines(row, choices)
    return Result(row, attempt, lines, answer.prompt_tokens, answer.completion_tokens)


def failed(recipe: Recipe, row: Row, attempt: int, error: RowError) -> Result:
    message = f"row {row.position}: {error}"
    choice = {recipe.output_column: None, "finish_reason": None, "usage": None, "error": message}
    lines = _lines(row, [choice] * recipe.options.n)
    return Result(row, attempt, lines, cause=error.cause, error=message)


def _lines(row: Row, choices: list[dict[str, Any]]) -> bytes:
    if len(choices) > 1:
        choices = [{"choice": index} | choice for index, choice in enumerate(choices)]
    own = {}
    for name, value in row.columns.items():
        if name in choices[0]:
            while name in choices[0] or name in row.columns or name in own:
                name = f"input_{name}"
        own[name] = value
    return _encoder.encode_lines([own | choice for choice in choices])
