"""A caller's options, under any dialect's names, as the one `Options` that the runner takes.

`Options` declares each option once. A dialect lists only where its names and values differ.
"""

from collections.abc import Callable, Mapping
from hashlib import blake2b
from typing import Any

import msgspec
from msgspec.structs import replace

from slotwise_protocol.errors import SlotwiseError, refusal
from slotwise_protocol.request import Constraint, JsonSchema, OneOf, Options, Regex

# An object, or its JSON text. `false` and "" are what clients send for none.
SchemaValue = dict[str, Any] | str | bool | None
JSON_MODE = JsonSchema('{"type":"object"}')
MAX_ALTERNATIVES = 20
MAX_PROBABILITIES = 100_000

# A dialect builds these from fields of its own.
_COMPOSED = ("constraint", "logprobs", "prompt_logprobs")


class Dialect:
    def __init__(
        self,
        spellings: Mapping[str, tuple[str, ...]],
        translate: Callable[[str, Any], Any],
    ) -> None:
        """Of an option's `spellings`, the first that is set wins. `translate` gives our values."""
        self._translate = translate
        self._options = {
            name: option
            for option in Options.__struct_fields__
            if option not in _COMPOSED
            for name in reversed(spellings.get(option, (option,)))
        }
        # A base for request bodies. It takes any value, since `Options` does the checking.
        fields = [(name, Any, None) for name in self._options]
        self.struct: Any = msgspec.defstruct("OptionFields", fields, kw_only=True)

    def read(self, source: object, prefix: str = "") -> dict[str, Any]:
        """The options that `source` sets. A refusal names `prefix` and the caller's spelling."""
        values: dict[str, Any] = {}
        spellings = {}
        for name, option in self._options.items():
            if (value := getattr(source, name, None)) is not None:
                values[option], spellings[option] = self._translate(option, value), prefix + name
        if not values:
            return values
        try:
            checked = Options.checked(**values)
        except SlotwiseError as error:
            raise error.respelled(spellings) from None
        return {option: getattr(checked, option) for option in values}


def merge_options(given: Mapping[str, Any], defaults: Mapping[str, Any]) -> Options:
    """Checks what the request gives, and fills in the rest from `defaults`, which are trusted."""
    inherited = {name: value for name, value in defaults.items() if name not in given}
    options = replace(Options.checked(**given), **inherited)
    if options.probabilities:
        if not isinstance(options.constraint, OneOf):
            raise refusal("probabilities", "it needs choices to answer with")
        if options.n * len(options.constraint.choices) > MAX_PROBABILITIES:
            cause = f"a request may have {MAX_PROBABILITIES:,} of them: n times the choices"
            raise refusal("probabilities", cause)
    return options


def derived_seed(seed: int | None, *place: int) -> int:
    """One for each prompt of many. A job resumed under a later release must get the same ones."""
    text = " ".join(map(str, (seed, *place)))
    return int.from_bytes(blake2b(text.encode(), digest_size=8).digest()) >> 1


def alternatives(logprobs: bool | int | None, top_logprobs: int | None) -> int | None:
    """How many to score beside each token, or None for no scores. Text completions say a number."""
    for field, count in (("logprobs", logprobs), ("top_logprobs", top_logprobs)):
        if not 0 <= (count or 0) <= MAX_ALTERNATIVES:
            cause = f"0 to {MAX_ALTERNATIVES} alternatives can be scored"
            raise refusal(field, cause)
    if logprobs is None or logprobs is False:
        if top_logprobs:
            raise refusal("top_logprobs", "it needs logprobs to be true")
        return None
    return top_logprobs or (0 if logprobs is True else logprobs)


def one_constraint(candidates: Mapping[str, Constraint | None]) -> tuple[str, Constraint | None]:
    """The field that holds the request's constraint, and the constraint if there is one."""
    given = [(field, each) for field, each in candidates.items() if each is not None]
    if len(given) > 1:
        cause = f"it cannot be used with {given[0][0]}: give one constraint"
        raise refusal(given[1][0], cause)
    return given[0] if given else ("constraint", None)


def json_schema(value: SchemaValue, field: str) -> JsonSchema | None:
    return None if value in (None, False, "") else JsonSchema(json_text(value, field))


def regex(pattern: str | None) -> Regex | None:
    return Regex(pattern) if pattern else None


def one_of(choices: list[str] | None) -> OneOf | None:
    return OneOf(tuple(choices)) if choices else None


def json_text(value: object, field: str) -> str:
    """Keeps the order of properties, which is the order that the model writes them in."""
    try:
        return value if isinstance(value, str) else msgspec.json.encode(value).decode()
    except RecursionError:
        raise refusal(field, "it is nested too deeply") from None
