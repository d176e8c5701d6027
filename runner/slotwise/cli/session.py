"""A loaded model for a command.

The event loop has its own thread. The main thread keeps the terminal and the signals, so neither a
prompt nor a slow pipe keeps the supervisor from draining the wire.
"""

import io
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import anyio
from anyio.abc import TaskStatus
from anyio.from_thread import BlockingPortal, start_blocking_portal

from slotwise.client.model import Model, running
from slotwise.settings import Settings
from slotwise.supervisor.local import staff_locally
from slotwise.supervisor.supervisor import Staff


@contextmanager
def loaded(
    path: Path, settings: Settings, staff: Staff = staff_locally
) -> Iterator[tuple[BlockingPortal, Model]]:
    """Leaving cancels every task on the portal, and waits for the runner to end."""

    async def hold(task_status: TaskStatus[Model]) -> None:
        async with running(path, settings, staff) as model:
            task_status.started(model)
            await anyio.sleep_forever()

    with start_blocking_portal(backend_options={"use_uvloop": True}) as portal:
        holder, model = portal.start_task(hold)
        yield portal, model
        holder.cancel()


def escape_output() -> None:
    """A model may say what the locale cannot."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
