"""The kind of job that makes every row's request from one recipe: the flags of `slotwise batch`."""

import secrets
from collections.abc import Collection, Iterator
from typing import Any

import msgspec
from msgspec.structs import asdict, replace

from slotwise.jobs.chaining import FIELDS
from slotwise.jobs.prompts import Prompter
from slotwise.jobs.rows import Row, refusal
from slotwise.jobs.task import Demand
from slotwise.request.defaults import NO_DEFAULTS, ModelDefaults
from slotwise.request.options import derived_seed
from slotwise_protocol.request import Chat, JsonSchema, OneOf, Options, Regex

_SHOWN_CHARS = 60

_PROMPT_WEIGHT = 12  # a prompt is also held as lists of token ids


class Recipe(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Journals store this. A new field needs a default under which old jobs run as before."""

    # In version 1, `system` was plain text, and labels were sampled unless the temperature was 0.
    version: int = 2
    prompt: str | None = None
    system: str | None = None
    raw: bool = False
    think: bool | None = None
    output_column: str = "response"
    # The flags' values, over those of `defaults`.
    options: Options = Options()
    defaults: ModelDefaults = NO_DEFAULTS

    @classmethod
    def from_json(cls, text: str) -> "Recipe":
        recipe = msgspec.json.decode(text, type=cls)
        return recipe if "version" in msgspec.json.decode(text) else replace(recipe, version=1)

    def in_version_1(self) -> "Recipe":
        """What the same flags meant then."""
        if isinstance(rule := self.options.constraint, OneOf):
            rule = replace(rule, likeliest=False)
        return replace(self, version=1, options=replace(self.options, constraint=rule))

    def with_defaults_of(self, earlier: "Recipe", given: Collection[str]) -> "Recipe":
        """A job keeps the model's defaults that it began with, but for the options `given`."""
        names = {*self.defaults.options, *earlier.defaults.options}.difference(given)
        options = replace(self.options, **{name: getattr(earlier.options, name) for name in names})
        return replace(self, defaults=earlier.defaults, options=options)

    def options_for(self, position: int, attempt: int, n: int) -> Options:
        return replace(self.options, seed=derived_seed(self.options.seed, position, attempt), n=n)

    def changes_since(self, earlier: "Recipe") -> Iterator[str]:
        before, now = earlier.flags(), self.flags()
        # A higher limit changes only the answers that met the old one, which --retries redoes.
        old, new = earlier.options.max_tokens, self.options.max_tokens
        if old and (new is None or new > old):
            del now["--max-tokens"]
        if self.options.truncate:  # it changes only rows that failed without it
            del now["--truncate"]
        for flag, value in now.items():
            if value != before[flag]:
                was, shown = _shown(before[flag]), _shown(value)
                short = max(len(was), len(shown)) <= _SHOWN_CHARS
                yield f"{flag} was {was} and is now {shown}" if short else f"{flag} has changed"

    def flags(self) -> dict[str, Any]:
        fields = asdict(self) | asdict(self.options)
        del fields["options"], fields["version"], fields["defaults"], fields["window"]
        rule = fields.pop("constraint")
        fields["schema"] = msgspec.Raw(rule.schema) if isinstance(rule, JsonSchema) else None
        fields["regex"] = rule.pattern if isinstance(rule, Regex) else None
        fields["choice"] = rule.choices if isinstance(rule, OneOf) else None
        if isinstance(rule, OneOf) and rule.likeliest:
            fields["temperature"] = None
        return {"-n" if k == "n" else "--" + k.replace("_", "-"): v for k, v in fields.items()}

    def to_json(self) -> str:
        # Defaults are spelled out, so that a release that changes one is noticed.
        return msgspec.json.encode(asdict(self) | {"options": asdict(self.options)}).decode()


def _shown(value: object) -> str:
    return "unset" if value is None else msgspec.json.encode(value).decode()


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

    def __init__(self, recipe: Recipe, given: Collection[str] = ()) -> None:
        """`given` names the options that flags have set."""
        if recipe.output_column.lower() in ("", *FIELDS):
            raise refusal(f"--output-column cannot be {recipe.output_column!r}")
        self.recipe, self._given = recipe, given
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
        self.recipe = self.recipe.with_defaults_of(earlier, self._given)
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
