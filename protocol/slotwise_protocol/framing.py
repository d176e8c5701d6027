"""Frames: a 4-byte big-endian length, then that many bytes of MessagePack. No IO."""

from collections.abc import Iterator, Sequence

import msgspec

from slotwise_protocol.errors import ErrorCode, SlotwiseError
from slotwise_protocol.messages import Command, Event, Failed, RequestId

MAX_FRAME_BYTES = 64 << 20
_HEADER_BYTES = 4


class _Addressed(msgspec.Struct):
    id: RequestId


_commands: msgspec.msgpack.Decoder[Command] = msgspec.msgpack.Decoder(Command)
_events = msgspec.msgpack.Decoder(list[Event])


def encode(message: Command | Sequence[Event]) -> bytes:
    try:
        body = msgspec.msgpack.encode(message)
    except UnicodeEncodeError:
        raise SlotwiseError(
            ErrorCode.INVALID_REQUEST, "the text is not valid Unicode: it holds a lone surrogate"
        ) from None
    if len(body) > MAX_FRAME_BYTES:
        raise SlotwiseError(ErrorCode.INVALID_REQUEST, _too_large("request", len(body)))
    return len(body).to_bytes(_HEADER_BYTES) + body


def decode_command(body: bytes) -> Command | Failed:
    """A bad command that has an id fails alone: the result is then the reply to send."""
    try:
        try:
            return _commands.decode(body)
        except msgspec.ValidationError as error:
            problem = SlotwiseError.invalid(error).problem
        except UnicodeDecodeError:
            problem = SlotwiseError(ErrorCode.INVALID_REQUEST, "a string is not UTF-8").problem
        return Failed(msgspec.msgpack.decode(body, type=_Addressed).id, problem)
    except msgspec.ValidationError:
        raise _broken(f"a frame holds no command: {problem.message}") from None
    except (msgspec.DecodeError, RecursionError) as error:
        raise _broken(f"a frame holds no command: {error}") from None


def decode_events(body: bytes) -> list[Event]:
    try:
        return _events.decode(body)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise _broken(f"a frame holds no events: {error}") from None


class FrameReader:
    """Cuts a byte stream into frame bodies."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes) -> Iterator[bytes]:
        self._buffer += data
        while len(self._buffer) >= _HEADER_BYTES:
            size = int.from_bytes(self._buffer[:_HEADER_BYTES])
            if size > MAX_FRAME_BYTES:
                raise _broken(_too_large("frame", size))
            end = _HEADER_BYTES + size
            if len(self._buffer) < end:
                return
            body = bytes(self._buffer[_HEADER_BYTES:end])
            del self._buffer[:end]
            yield body

    def close(self) -> None:
        if self._buffer:
            raise _broken(f"torn frame: the input ended {len(self._buffer)} bytes into it")


def _too_large(what: str, size: int) -> str:
    return f"a {what} of {size:,} bytes is over the limit of {MAX_FRAME_BYTES:,}"


def _broken(message: str) -> SlotwiseError:
    return SlotwiseError(ErrorCode.PROTOCOL_ERROR, message)
