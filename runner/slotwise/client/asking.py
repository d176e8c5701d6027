"""A call's schema and keywords, checked once and applied to any number of prompts."""

from collections.abc import AsyncIterable, Iterable, Mapping
from typing import Any, Generic, Self

from msgspec.structs import replace

from slotwise.client import schemas
from slotwise.client.answer import Answer, Parser, T, parsed
from slotwise.client.checks import builtin, check_many, checked, refusal
from slotwise.client.flight import Flight
from slotwise.client.keywords import Keywords, PromptKeywords
from slotwise.client.prompts import Prompter, PromptLike
from slotwise.client.seeds import derived_seed
from slotwise.supervisor.supervisor import RequestStream, Supervisor
from slotwise_protocol.messages import Delta, Ready
from slotwise_protocol.request import JsonSchema, OneOf, Options, Regex

Schema = type[T] | Mapping[str, Any] | None
Prompts = Iterable[PromptLike] | AsyncIterable[PromptLike]

# How many finished choices may wait in `map` behind one that is slow.
MAX_HELD_CHOICES = 65_536


class Stream(Generic[T]):
    """Iterate it for deltas. `answer` waits for the whole, and drops deltas that are unread."""

    def __init__(self, call: RequestStream, parse: Parser[T] | None) -> None:
        self._call = call
        self._parse = parse

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Delta:
        return await anext(self._call)

    def __getattr__(self, name: str) -> Any:
        """The request's counts and times so far."""
        return getattr(self._call, name)

    async def answer(self) -> Answer[T]:
        return parsed(await self._call.answer(), self._parse)

    def close(self) -> None:
        self._call.__exit__()


class Asking(Generic[T]):
    def __init__(
        self, supervisor: Supervisor, info: Ready, schema: Schema[T], keywords: Keywords
    ) -> None:
        fields: dict[str, Any] = dict(keywords)
        shaping = {
            name: fields.pop(name) for name in PromptKeywords.__annotations__ & fields.keys()
        }
        self._supervisor = supervisor
        self._slots = sum(runner.slots for runner in supervisor.runners)
        self._prompter = Prompter(bool(info.chat_template), **shaping)
        self._options = _options(schema, **fields)
        self._parse: Parser[Any] | None = None
        if schema is not None:
            self._parse = schemas.parser(schema)
        elif constraint := self._options.constraint:
            self._parse = schemas.parser({}) if isinstance(constraint, JsonSchema) else str

    async def generate(self, prompt: PromptLike, position: int | None = None) -> Answer[T]:
        options = self._options
        if position is not None and options.seed is not None:
            options = replace(options, seed=derived_seed(options.seed, position))
        with self._supervisor.submit(self._prompter(prompt), options) as call:
            return parsed(await call.answer(), self._parse, position or 0)

    async def stream(self, prompt: PromptLike) -> Stream[T]:
        call = self._supervisor.submit(self._prompter(prompt), self._options, True, paced=True)
        return Stream(call, self._parse)

    def map(
        self, prompts: Prompts, ordered: bool, return_exceptions: bool
    ) -> Flight[PromptLike, Answer[T]]:
        check_many(prompts, "prompts")
        n = self._options.n
        # Twice the slots, so that a freed slot finds a request waiting.
        width = 2 * -(-max(self._slots, 1) // n)
        held = MAX_HELD_CHOICES // n
        return Flight(self.generate, prompts, width, held, ordered, return_exceptions)


def _options(schema: object, regex: Any = None, choices: Any = None, **fields: Any) -> Options:
    ways = {
        "schema": None if schema is None else JsonSchema(schemas.schema_text(schema)),
        "regex": None if regex is None else Regex(checked(regex, str, "regex")),
        "choices": None if choices is None else OneOf(checked(choices, tuple[str, ...], "choices")),
        "constraint": fields.get("constraint"),
    }
    given = [name for name, constraint in ways.items() if constraint is not None]
    if len(given) > 1:
        raise refusal(given[1], f"it cannot be used with {given[0]}")
    if given:
        fields["constraint"] = ways[given[0]]
    fields = builtin(fields)
    for name in "stop", "logit_bias":
        if fields.get(name) is None:
            fields.pop(name, None)
    if isinstance(fields.get("stop"), str):
        fields["stop"] = [fields["stop"]]
    return Options.checked(**fields)
