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
            earlier = msgspec.json.decode(settings, type=Recipe)
        except msgspec.DecodeError as error:
            return [f"another version of slotwise began it ({error})"]
        self._default_seed(earlier.options.seed)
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

    def _default_seed(self, seed: int | None) -> None:
        if not self._seed_given:
            self.recipe = replace(self.recipe, options=replace(self.recipe.options, seed=seed))
