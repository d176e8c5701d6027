"""slotwise ps"""

from contextlib import closing
from datetime import UTC, datetime, timedelta

import msgspec
import typer

from slotwise.cli.console import print_table
from slotwise.cli.flags import with_groups
from slotwise.cli.server_flags import AddressFlags, fall_back
from slotwise_protocol.errors import ErrorCode, SlotwiseError

_TIMEOUT_S = 10
_FOREVER = timedelta(days=100 * 365)
_LOOPBACK = {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}


class _Loaded(msgspec.Struct):
    name: str
    size: int
    size_vram: int
    context_length: int
    expires_at: datetime
    requests: int = 0


class _Reply(msgspec.Struct):
    models: list[_Loaded] = []
    error: str = ""


@with_groups
def ps(context: typer.Context, address: AddressFlags) -> None:
    """List the models that the running server has loaded."""
    from rich.filesize import decimal

    fall_back(context, address)
    rows = [
        (m.name, decimal(m.size), _processor(m), str(m.context_length), str(m.requests), _until(m))
        for m in _ask(address)
    ]
    print_table(("NAME", "SIZE", "PROCESSOR", "WINDOW", "REQUESTS", "UNTIL"), rows)


def _ask(address: AddressFlags) -> list[_Loaded]:
    from http.client import HTTPConnection, HTTPException

    host = _LOOPBACK.get(address.host, address.host)
    key = {"Authorization": f"Bearer {address.api_key}".encode()} if address.api_key else {}
    try:
        with closing(HTTPConnection(host, address.port, timeout=_TIMEOUT_S)) as connection:
            connection.request("GET", "/api/ps", headers=key)
            response = connection.getresponse()
            reply = msgspec.json.decode(response.read(), type=_Reply)
    except OSError as error:
        cause = f"does not answer ({error}). Start `slotwise serve`, or give --host and --port"
    except (HTTPException, msgspec.DecodeError):
        cause = "is not a slotwise server"
    else:
        if response.status == 200:
            return reply.models
        cause = "needs the right --api-key" if response.status == 401 else f"says: {reply.error}"
    raise SlotwiseError(ErrorCode.UNAVAILABLE, f"{host}, port {address.port}, {cause}")


def _processor(model: _Loaded) -> str:
    gpu = min(100, round(100 * model.size_vram / max(1, model.size)))
    return {0: "100% CPU", 100: "100% GPU"}.get(gpu, f"{100 - gpu}%/{gpu}% CPU/GPU")


def _until(model: _Loaded) -> str:
    left = max(timedelta(), model.expires_at.astimezone(UTC) - datetime.now(UTC))
    return "forever" if left > _FOREVER else f"in {timedelta(seconds=round(left.total_seconds()))}"
