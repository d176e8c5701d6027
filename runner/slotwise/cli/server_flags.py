"""The flags of `serve` and `ps`: the address, and Ollama's variables.

Those count where neither a flag nor its SLOTWISE_* variable is set.
"""

import math
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, get_args

import typer

from slotwise.api.duration import seconds
from slotwise.cli.flags import bad_flag, flag
from slotwise.settings import KvType

_HOST = re.compile(
    r"(?:(?P<scheme>https?)://)?"
    r"(?:(?P<bare_v6>[\da-f]*:[\da-f]*:[\da-f:.]*)"
    r"|(?:\[(?P<v6>[\da-f:.]+)\]|(?P<name>[\w.-]*))(?::(?P<port>\d{1,5}))?)"
    r"(?:/.*)?",
    re.ASCII | re.IGNORECASE,
)
_PORTS = {"http": 80, "https": 443, "": 11434}


@dataclass
class AddressFlags:
    host: Annotated[str, flag("--host", "HOST", "The server's address.")] = "127.0.0.1"
    port: Annotated[int, flag("--port", "PORT", "The server's port.", min=0, max=65535)] = 11434
    api_key: Annotated[
        str | None, flag("--api-key", "KEY", "The bearer token that requests must carry.")
    ] = None

    def __post_init__(self) -> None:
        # An unset variable in a script must not leave the server open. Typer skips an empty one.
        key = os.environ.get("SLOTWISE_API_KEY") if self.api_key is None else self.api_key
        if key is not None and not key.strip():
            raise bad_flag("--api-key (SLOTWISE_API_KEY)", "it is empty")
        if key and not (key.isprintable() and key == key.strip()):
            raise bad_flag("--api-key (SLOTWISE_API_KEY)", "it has a line break or outer spaces")


def host_and_port(text: str) -> tuple[str, int]:
    """As for Ollama, a port with no host before it means every address."""
    if match := _HOST.fullmatch(text):
        host = match["bare_v6"] or match["v6"] or match["name"]
        port = int(match["port"] or _PORTS[(match["scheme"] or "").lower()])
        if port <= 65535:
            return host or ("0.0.0.0" if match["port"] else "127.0.0.1"), port
    raise ValueError("expected [http://]HOST[:PORT], such as 127.0.0.1:11434")


def _count(least: int, most: int) -> Callable[[str], int | None]:
    def parse(text: str) -> int | None:
        if text.isdecimal() and (int(text) == 0 or least <= int(text) <= most):
            return int(text) or None
        raise ValueError(f"expected a whole number from {least} to {most:,}, or 0 for the default")

    return parse


def _kv_type(text: str) -> str:
    if text.lower() not in get_args(KvType):
        raise ValueError(f"expected one of {', '.join(get_args(KvType))}")
    return text.lower()


_VARIABLES: dict[str, tuple[str, Callable[[str], Any]]] = {
    "host": ("OLLAMA_HOST", lambda text: host_and_port(text)[0]),
    "port": ("OLLAMA_HOST", lambda text: host_and_port(text)[1]),
    "ctx": ("OLLAMA_CONTEXT_LENGTH", _count(2, 2**24)),
    "kv_type": ("OLLAMA_KV_CACHE_TYPE", _kv_type),
    "max_queue": ("OLLAMA_MAX_QUEUE", _count(1, 1_000_000)),
    "max_models": ("OLLAMA_MAX_LOADED_MODELS", _count(1, 1_000_000)),
    "keep_alive_s": ("OLLAMA_KEEP_ALIVE", seconds),
    "load_timeout_s": ("OLLAMA_LOAD_TIMEOUT", lambda text: seconds(text) or math.inf),
    "allow_origin": ("OLLAMA_ORIGINS", lambda text: text.replace(",", " ").split()),
}


def fall_back(context: typer.Context, *groups: object) -> None:
    """Fills in the fields of these groups of flags that were left at their defaults."""
    for group in groups:
        for name in sorted(vars(group).keys() & _VARIABLES.keys()):
            variable, parse = _VARIABLES[name]
            text = os.environ.get(variable, "").strip(" \t\r\n\"'")
            source = context.get_parameter_source(name)
            if text and source and source.name == "DEFAULT":
                try:
                    value = parse(text)
                except ValueError as error:
                    raise bad_flag(variable, f"{text!r}: {error}") from None
                if value is not None:
                    setattr(group, name, value)
