"""The fields that chat and text completions share, and the options that they come to."""

from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from slotwise.api.constraints import at_temperature
from slotwise.api.defaults import model_options
from slotwise.api.openai.formats import FormatFields
from slotwise.api.refusals import refusal, renamed
from slotwise.api.scores import alternatives
from slotwise.models.installed import Installed
from slotwise_protocol.errors import SlotwiseError
from slotwise_protocol.request import Options

_DEFAULTS = {"temperature": 1.0, "top_p": 1.0, "min_p": 0.0, "top_k": 40}
_SAME_NAMES = """
    n stop stop_token_ids ignore_eos seed temperature top_k top_p min_p repeat_last_n
    frequency_penalty presence_penalty logit_bias truncate shift priority cache_salt
"""
# The caller's names for an option. The first that is set wins.
_SPELLINGS = {name: (name,) for name in _SAME_NAMES.split()} | {
    "max_tokens": ("max_completion_tokens", "max_tokens", "n_predict"),
    "repeat_penalty": ("repeat_penalty", "repetition_penalty"),
    "window": ("num_ctx",),
    "keep": ("n_keep",),
}


class StreamOptions(Struct):
    include_usage: bool | None = None


class Fields(FormatFields):
    """Types only: the ranges are those of Options."""

    model: str | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    n: int | None = None
    best_of: int | None = None
    logprobs: bool | int | None = None
    top_logprobs: int | None = None

    max_completion_tokens: int | None = None
    max_tokens: int | None = None
    n_predict: int | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool | None = None

    seed: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repeat_penalty: float | None = None
    repetition_penalty: float | None = None
    repeat_last_n: int | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    logit_bias: dict[int, float] | list[tuple[int, float | bool]] | None = None

    num_ctx: int | None = None
    truncate: bool | None = None
    shift: bool | None = None
    n_keep: int | None = None
    priority: int | None = None
    cache_salt: str | None = None

    @property
    def include_usage(self) -> bool:
        return bool(self.stream_options and self.stream_options.include_usage)

    def options(self, model: Installed, max_tokens: int | None = None) -> Options:
        """The request's values, over the model's own, over the dialect's."""
        values: dict[str, Any] = {"max_tokens": max_tokens, **_DEFAULTS, **model_options(model)}
        spellings = {}
        for option, names in _SPELLINGS.items():
            for name in reversed(names):
                if (value := getattr(self, name)) is not None:
                    values[option], spellings[option] = _translated(option, value), name
        try:
            options = Options.checked(**values)
        except SlotwiseError as error:
            raise renamed(error, spellings) from None
        if not 0 <= (self.best_of or 0) <= options.n:
            raise refusal("best_of", "choices are not ranked, so it can only be n")
        logprobs = alternatives(self.logprobs, self.top_logprobs)
        constraint = at_temperature(self.constraint()[1], self.temperature)
        return replace(options, constraint=constraint, logprobs=logprobs)

    def spellings(self) -> dict[str, str]:
        """The caller's names for what the runner may refuse."""
        return {"constraint": self.constraint()[0]}


def _translated(option: str, value: Any) -> Any:
    match option, value:
        case ("max_tokens", -1 | -2) | ("seed", -1):
            return None
        case "top_k", -1:
            return 0
        case "stop", str():
            return [value] if value else []
        case "stop", list():
            return [string for string in value if string]
        case "logit_bias", list():
            # llama-server's pairs, in which false bans a token.
            return {token: -100 if bias is False else bias for token, bias in value}
    return value
