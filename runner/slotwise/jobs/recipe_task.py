"""The kind of job that makes every row's request from one recipe."""

import secrets
from collections.abc import Collection

import msgspec
from msgspec.structs import replace

from slotwise.jobs.chaining import FIELDS
from slotwise.jobs.prompts import Prompter
from slotwise.jobs.recipe import Recipe
from slotwise.jobs.rows import Row, refusal
from slotwise.jobs.task import Demand
from slotwise_protocol.request import Chat

_PROMPT_WEIGHT = 12  # a prompt is also held as lists of token ids


class _Ending(msgspec.Struct):
    finish_reason: str | None
    usage: dict[str, int] | None
    error: str


def _cut_at(line: bytes) -> int | None:
    """The tokens of an answer that met a length limit, and did not fail for it."""
    ending = msgspec.json.decode(line, type=_Ending)
    cut = ending.finish_reason == "length" and not ending.error
    return ending.usage["completion_tokens"] if cut and ending.usage else None


class RecipeTask:
    kind = "recipe"

    def __init__(self, recipe: Recipe) -> None:
        if recipe.output_column.lower() in ("", *FIELDS):
            raise refusal(f"--output-column cannot be {recipe.output_column!r}")
        self.recipe = recipe
        self.prompter = Prompter(recipe)
        self.wanted_columns: Collection[str] = self.prompter.wanted_columns
        self._options_bytes = len(msgspec.msgpack.encode(recipe.options))
        self._seed_given = recipe.options.seed is not None
        self._default_seed(secrets.randbits(32))

    @property
    def seed(self) -> int | None:
        return self.recipe.options.seed

    def settings(self) -> str:
        return self.recipe.to_json()

    def resume(self, settings: str) -> list[str]:
        try:
            earlier = Recipe.from_json(settings)
        except msgspec.DecodeError as error:
            return [f"another version of slotwise began it ({error})"]
        self._default_seed(earlier.options.seed)
        if earlier.version == 1:
            self.recipe = self.recipe.in_version_1()
            self.prompter = Prompter(self.recipe)
        return list(self.recipe.changes_since(earlier))

    def demand(self, row: Row) -> Demand:
        prompt, n = self.prompter(row), self.recipe.options.n
        if isinstance(prompt, Chat):
            text = "\0".join(f"{message.role}\0{message.content}" for message in prompt.messages)
        else:
            text = prompt if isinstance(prompt, str) else prompt.text
        # No less than the supervisor counts, which is the request once for each choice.
        request_bytes = len(msgspec.msgpack.encode(prompt)) + self._options_bytes
        return Demand(text.encode(), n, len(row.source) + request_bytes * max(_PROMPT_WEIGHT, n))

    def count_cut(self, lines: bytes) -> int:
        return sum(_cut_at(line) is not None for line in lines.splitlines())

    def can_improve(self, lines: bytes) -> bool:
        """Whether an answer was cut off by anything but the present --max-tokens."""
        limit = self.recipe.options.max_tokens
        return any(_cut_at(line) not in (None, limit) for line in lines.splitlines())

    def _default_seed(self, seed: int | None) -> None:
        if not self._seed_given:
            self.recipe = replace(self.recipe, options=replace(self.recipe.options, seed=seed))
