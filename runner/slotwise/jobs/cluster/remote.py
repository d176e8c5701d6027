"""The driver's end of an agent."""

import asyncio
from collections.abc import Callable
from typing import Any

import anyio
import msgspec
from ray.exceptions import RayError

from slotwise.jobs.cluster.agent import Parcel
from slotwise.settings import RunnerSettings
from slotwise_protocol import framing
from slotwise_protocol.errors import ErrorCode, SlotwiseError
from slotwise_protocol.messages import Command, Event

# An agent watches its runner, so only a frozen or cut-off agent is silent for this long.
SILENCE_S = 60
_parcels = msgspec.msgpack.Decoder(Parcel)


class Lost(SlotwiseError):
    """The agent has gone, most often with its node."""

    def __init__(self, cause: str, details: str = "") -> None:
        super().__init__(ErrorCode.UNAVAILABLE, cause)
        self.details = details


async def answer_of(call: Any) -> Any:
    """Waits for a call to an agent."""
    try:
        return await asyncio.wrap_future(call.future())
    except RayError as error:
        raise Lost(f"its actor has gone ({type(error).__name__})", str(error)) from None


class RemoteRunner:
    pid: int | None = None

    def __init__(
        self, agent: Any, settings: RunnerSettings, receive: Callable[[Event], None]
    ) -> None:
        self.ended_from_outside = False
        self._agent = agent
        self._settings = settings
        self._receive = receive
        self._unsent: list[bytes] = []

    def send(self, command: Command) -> None:
        self._unsent.append(framing.encode(command))

    async def run(self) -> SlotwiseError:
        """One exchange is in flight at a time, which keeps both directions in order."""
        try:
            await self._promptly(self._agent.start.remote(self._settings))
            while True:
                frames, self._unsent = b"".join(self._unsent), []
                parcel = _parcels.decode(await self._promptly(self._agent.exchange.remote(frames)))
                for event in parcel.events:
                    self._receive(event)
                if parcel.end:
                    self.ended_from_outside = parcel.ended_from_outside
                    return SlotwiseError.of(parcel.end)
        except Lost as error:
            return error

    @staticmethod
    async def _promptly(call: Any) -> Any:
        with anyio.move_on_after(SILENCE_S):
            return await answer_of(call)
        raise Lost(f"it was silent for {SILENCE_S} s")
