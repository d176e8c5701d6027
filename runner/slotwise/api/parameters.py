"""Options under Ollama's names, as a request or a model in its store gives them."""

from typing import Any

from msgspec import Struct
from msgspec.structs import asdict

from slotwise_protocol.errors import SlotwiseError
from slotwise_protocol.request import Options

# Ollama takes a float for any integer, and drops its fraction.
Integer = int | float


class Extras(Struct, kw_only=True):
    """What may stand among the options or beside them."""

    top_k: Integer | None = None
    min_p: float | None = None
    ignore_eos: bool | None = None
    priority: Integer | None = None
    truncate: bool | None = None
    shift: bool | None = None
    cache_salt: str | None = None


class Parameters(Extras, kw_only=True):
    num_ctx: Integer | None = None
    num_keep: Integer | None = None
    num_predict: Integer | None = None
    seed: Integer | None = None
    stop: list[str] | None = None
    temperature: float | None = None
    top_p: float | None = None
    repeat_penalty: float | None = None
    repeat_last_n: Integer | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None


_RENAMED = {"num_ctx": "window", "num_keep": "keep", "num_predict": "max_tokens"}
_INTEGERS = {*_RENAMED, "top_k", "priority", "seed", "repeat_last_n"}
_FILL_THE_WINDOW = ("num_predict", -2)
_SPECIAL: dict[str, dict[int, int | None]] = {
    "num_ctx": {0: None},
    "num_predict": {0: None, -1: None, -2: None},
    "seed": {-1: None},
    "top_k": {-1: 0},
}


def option_fields(given: Extras, prefix: str = "") -> dict[str, Any]:
    """Checked fields of Options. A refusal names `prefix` and the name that the caller wrote."""
    fields: dict[str, Any] = {}
    for name, value in asdict(given).items():
        if value is None or name not in Parameters.__struct_fields__:
            continue
        if name in _INTEGERS:
            value = int(value)
            if (name, value) == _FILL_THE_WINDOW:
                fields.setdefault("shift", False)
            value = _SPECIAL.get(name, {}).get(value, value)
        ours = _RENAMED.get(name, name)
        try:
            fields[ours] = getattr(Options.checked(**{ours: value}), ours)
        except SlotwiseError as error:
            message = prefix + name + error.message.removeprefix(ours)
            raise SlotwiseError(error.code, message, prefix + name) from None
    return fields
