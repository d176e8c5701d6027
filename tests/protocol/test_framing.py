import math

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from slotwise_protocol import framing
from slotwise_protocol.errors import ErrorCode, SlotwiseError
from slotwise_protocol.messages import Cancel, Delta, Failed, Finished, Hello, Submit
from slotwise_protocol.request import Chat, Message, Options, Text

COMMANDS = [
    Hello(1),
    Submit(1, Chat([Message("user", "héllo")]), Options(logit_bias={5: -1.5}, stop=("x",))),
    Cancel(1),
]


@given(st.integers(1, 40))
def test_frames_survive_any_cutting(size):
    data, reader = b"".join(map(framing.encode, COMMANDS)), framing.FrameReader()
    pieces = [data[start : start + size] for start in range(0, len(data), size)]
    assert [framing.decode_command(b) for p in pieces for b in reader.feed(p)] == COMMANDS
    reader.close()


def test_the_bytes_are_as_documented():
    frame = framing.encode([Delta(7, 0, "Hi", [42]), Finished(7)])
    assert int.from_bytes(frame[:4], "big") == len(frame) - 4
    assert msgspec.msgpack.decode(frame[4:]) == [
        {"type": "delta", "id": 7, "choice": 0, "text": "Hi", "tokens": [42]},
        {"type": "finished", "id": 7},
    ]


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("temperature", math.nan),
        ("temperature", -1),
        ("top_p", math.inf),
        ("max_tokens", 0),
        ("n", 10**6),
        ("seed", 2**63),
        ("stop", [""]),
        ("logit_bias", {1: math.nan}),
        ("temprature", 1),
    ],
)
def test_a_bad_option_fails_its_request_alone_by_name(field, value):
    prompt = {"type": "text", "text": "hi"}
    body = {"type": "submit", "id": 3, "prompt": prompt, "options": {field: value}}
    reply = framing.decode_command(msgspec.msgpack.encode(body))
    assert isinstance(reply, Failed) and reply.id == 3
    assert field in reply.problem.message
    with pytest.raises(SlotwiseError, match=field):
        Options.checked(**{field: value})


@pytest.mark.parametrize("body", [b"", b"\xc1", b"\x91" * 100_000, b"\x81\xa4type\xa3foo"])
def test_a_frame_that_is_no_command_is_a_protocol_error(body):
    with pytest.raises(SlotwiseError) as refusal:
        framing.decode_command(body)
    assert refusal.value.code == ErrorCode.PROTOCOL_ERROR


def test_a_lone_surrogate_is_refused_before_it_is_sent():
    with pytest.raises(SlotwiseError, match="lone surrogate"):
        framing.encode(Submit(1, Text("\ud800")))
