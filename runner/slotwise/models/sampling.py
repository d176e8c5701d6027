"""The sampling that a model's makers ask for, under the names of `Options`."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from slotwise.models.conversions import read_note
from slotwise.models.header import read_header
from slotwise_protocol.errors import SlotwiseError
from slotwise_protocol.request import Options

_GGUF_NAMES = {
    "temperature": "general.sampling.temp",
    "top_k": "general.sampling.top_k",
    "top_p": "general.sampling.top_p",
    "min_p": "general.sampling.min_p",
    "repeat_penalty": "general.sampling.penalty_repeat",
    "repeat_last_n": "general.sampling.penalty_last_n",
}
_TRANSFORMERS_NAMES = {name: name for name in ("temperature", "top_k", "top_p", "min_p")} | {
    "repeat_penalty": "repetition_penalty"
}


def model_sampling(path: Path) -> dict[str, Any]:
    if note := read_note(path):
        return _usable(note.sampling, {name: name for name in note.sampling})
    return _usable(read_header(path).metadata, _GGUF_NAMES)


def generation_sampling(config: Mapping[str, Any]) -> dict[str, Any]:
    """Of a generation_config.json, whose penalty is for every token so far."""
    sampling = _usable(config, _TRANSFORMERS_NAMES)
    return sampling | ({"repeat_last_n": -1} if sampling.get("repeat_penalty", 1) != 1 else {})


def _usable(values: Mapping[str, Any], names: Mapping[str, str]) -> dict[str, Any]:
    """A value that no request could have is left out, as it would fail them all."""
    found = {}
    for option, name in names.items():
        if isinstance(value := values.get(name), int | float):
            value = float(f"{value:.7g}")  # a GGUF's float32 holds 0.6 as 0.60000002
            value = max(value, 0.0) if option == "top_k" else value  # -1 also means all
            with suppress(SlotwiseError):
                checked = Options.checked(**{option: int(value) if value.is_integer() else value})
                found[option] = getattr(checked, option)
    return found
