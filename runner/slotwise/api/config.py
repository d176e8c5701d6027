"""What `slotwise serve` was asked to do."""

from dataclasses import dataclass, field
from pathlib import Path

from slotwise.models.installed import Installed
from slotwise.settings import Settings


@dataclass(frozen=True, kw_only=True)
class ServerConfig:
    # Loaded at the start and kept. It also answers to `aliases`, and to a request with no model.
    served: Installed | None = None
    aliases: tuple[str, ...] = ()
    settings: Settings = field(default_factory=Settings)

    host: str = "127.0.0.1"
    port: int = 11434
    api_key: str | None = field(default=None, repr=False)
    # Lets the server listen beyond loopback with no key.
    no_auth: bool = False
    allowed_hosts: tuple[str, ...] = ()
    allowed_origins: tuple[str, ...] = ()

    keep_alive_s: float = 300.0
    max_models: int = 3
    drain_s: float = 300.0
    # For uploaded files and batches. The default is under XDG_DATA_HOME.
    data_dir: Path | None = None
