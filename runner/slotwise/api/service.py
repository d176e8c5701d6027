"""What every handler works with: names become models, and models take requests."""

import math
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import anyio
from aiohttp import web

from slotwise.api.catalog import Catalog
from slotwise.api.connection import CONNECTION
from slotwise.api.metrics import Metrics
from slotwise.api.model_client import ModelClient
from slotwise.models import installed
from slotwise.models.installed import Installed
from slotwise.settings import Settings
from slotwise.supervisor.manager import ModelManager
from slotwise.supervisor.supervisor import Supervisor
from slotwise_protocol.errors import ErrorCode, SlotwiseError, refusal

MAX_NAME_LENGTH = 512


@dataclass(frozen=True, kw_only=True)
class ServerConfig:
    """What `slotwise serve` was asked to do."""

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


class Service:
    def __init__(self, config: ServerConfig, manager: ModelManager) -> None:
        self.config = config
        self.manager = manager
        self.metrics = Metrics(manager)
        self.catalog = Catalog(config.settings.ctx)
        self.draining = False
        # Those still on their way in or out count too, though no model holds them.
        self.open_posts = 0
        self._served_names = {
            _plain(name) for name in (config.served.name, "", *config.aliases)
        } if config.served else set()  # fmt: skip

    async def models(self) -> list[Installed]:
        models = await anyio.to_thread.run_sync(installed.installed)
        served = self.config.served
        return [served, *(m for m in models if m.name != served.name)] if served else models

    async def find(self, name: str | None) -> Installed:
        """A model to run. Its files are read whole if they are new."""
        model = await self.look_up(name)
        return model if model.fingerprint else await self.catalog.identified(model)

    async def look_up(self, name: str | None) -> Installed:
        """Only among served and installed names: never a path, and never a download."""
        name = name or ""
        if self.config.served and _plain(name) in self._served_names:
            return self.config.served
        check_name(name)
        served = self.config.served
        if model := await self.catalog.find(name):
            # Under another spelling, it still has the adapter and template that it is served with.
            is_served = served and (served.name, served.path) == (model.name, model.path)
            return served if served and is_served and served.key != model.key else model
        way_out = "Get it with `slotwise pull`"
        if served:
            way_out = f"Ask for {served.name!r}, or give that model this name with --alias"
        message = f"model {name!r} not found. {way_out}"
        raise SlotwiseError(ErrorCode.MODEL_NOT_FOUND, message, "model")

    def supervisor(self, model: Installed, keep_alive_s: float | None = None) -> Supervisor:
        """Starts loading the model if need be. Use the result before the next await."""
        served = bool(self.config.served and self.config.served.key == model.key)
        if keep_alive_s is None:
            resident = self.manager.resident(model)
            default_s = math.inf if served else self.config.keep_alive_s
            keep_alive_s = (resident and resident.keep_alive_s) or default_s
        return self.manager.use(model, keep_alive_s, pinned=served)

    def client(
        self, request: web.Request, model: Installed, keep_alive_s: float | None = None
    ) -> ModelClient:
        def count(prompt_tokens: int, output_tokens: int) -> None:
            _, prompt_before, output_before = request.get(USAGE, ("", 0, 0))
            request[USAGE] = (
                model.name,
                prompt_before + prompt_tokens,
                output_before + output_tokens,
            )

        supervisor = partial(self.supervisor, model, keep_alive_s)
        return ModelClient(model, supervisor, self.metrics, count, request[CONNECTION].streams)


def check_name(name: str) -> None:
    if not 0 < len(name) <= MAX_NAME_LENGTH:
        raise refusal("model", f"a name of 1 to {MAX_NAME_LENGTH} characters is required")


def _plain(name: str) -> str:
    return name.lower().removeprefix("hf.co/").removesuffix(":latest").removesuffix(".gguf")


SERVICE = web.AppKey("service", Service)
# For the log: the model, the prompt tokens and the output tokens.
USAGE = web.RequestKey("usage", tuple)
