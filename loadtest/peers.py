"""Starts the servers that slotwise is compared with."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from loadtest.endpoint import Endpoint
from loadtest.program import Program

# After an abandoned run, a peer would first work off its queue.
GRACE_S = 0.5


@contextmanager
def llama_server(
    program: Path, model: Path, flags: Sequence[str], log: Path
) -> Iterator[tuple[Program, Endpoint]]:
    # The address comes last, so that no flag can move the server off loopback.
    address = ("--host", "127.0.0.1", "--port", "0")
    command = [str(program), "-m", str(model), "--offline", "--no-ui", *flags, *address]
    with Program.running(command, {}, log, GRACE_S) as server:
        endpoint = Endpoint(server.logged(r"listening on (http://127\.0\.0\.1:\d+)\s"))
        while endpoint.json("/health").get("status") != "ok":
            server.wait()
        yield server, endpoint
