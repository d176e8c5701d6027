"""Where the server is, for `serve` and for the commands that ask it."""

import os
from dataclasses import dataclass
from typing import Annotated

from slotwise.cli.flags import bad_flag, flag


@dataclass
class Address:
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
