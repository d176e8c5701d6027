"""`slotwise runner` as another supervisor sees it, with none of our code on this side."""

import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import msgspec
import pytest

from tests import faulty_runner

HELLO = {"type": "hello", "version": 2}


def submit(number, text, **options):
    prompt = {"type": "text", "text": text}
    return {"type": "submit", "id": number, "prompt": prompt, "options": options}


class Peer:
    def __init__(self, process):
        self.process = process
        self.events = self._read()

    def write(self, data):
        self.process.stdin.write(data)
        self.process.stdin.flush()

    def send(self, *commands):
        bodies = map(msgspec.msgpack.encode, commands)
        self.write(b"".join(len(body).to_bytes(4, "big") + body for body in bodies))

    def until(self, *types):
        seen = []
        for event in self.events:
            seen.append(event)
            if event["type"] in types:
                return seen
        raise AssertionError(f"no {types} in {seen}")

    def last_words(self):
        problem = self.until("fatal")[-1]["problem"]
        assert self.process.wait() == 1
        assert self.process.stderr.read().decode() == f"slotwise runner: {problem['message']}\n"
        return problem["code"], problem["message"]

    def _read(self):
        while header := self.process.stdout.read(4):
            yield from msgspec.msgpack.decode(self.process.stdout.read(int.from_bytes(header)))


@contextmanager
def peer_of(*command, greet=True):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, *command], **pipes) as process:
        try:
            peer = Peer(process)
            assert next(peer.events) == HELLO
            if greet:
                peer.send(HELLO)
                peer.until("ready")
            yield peer
        finally:
            process.kill()


@pytest.fixture
def runner(tiny_model):
    command = ("-m", "slotwise", "runner", tiny_model(), "--threads", "1")
    return lambda *flags, greet=True: peer_of(*command, *flags, greet=greet)


def test_a_request_from_start_to_end(runner):
    with runner() as peer:
        peer.send(submit(1, "abc", max_tokens=3, ignore_eos=True, seed=9))
        events = [event for event in peer.until("finished") if event["type"] != "stats"]
        assert [event["type"] for event in events] == [
            *("accepted", "started", "advanced", "advanced", "delta", "finished")
        ]
        assert events[0] | {"prompt": [97, 98, 99], "seed": 9, "window": 4096} == events[0]
        assert events[-2]["finish_reason"] == "length"
        peer.process.stdin.close()
        assert peer.process.wait() == 0


def test_the_supervisor_in_the_manual_works(tiny_model):
    page = (Path(__file__).parents[2] / "docs/wire.md").read_text()
    program = page.partition("```python\n")[2].partition("```")[0]
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    command = [sys.executable, "-c", program, tiny_model()]
    ended = subprocess.run(
        command, env=os.environ | {"PATH": path}, capture_output=True, check=True
    )
    assert ended.stdout.endswith(b"[finished]\n")


def test_bad_requests_fail_alone(runner):
    bad = [
        submit(1, "a", temperature="hot"),
        submit(2, ""),
        submit(3, "a", logit_bias={10**6: 1}),
        submit(4, "a") | {"prompt": {"type": "tokens", "ids": [10**6]}},
        submit(5, "a") | {"resume": [[10**6]]},
        submit(6, "a", max_tokens=1) | {"resume": [[1, 2]]},
        {"type": "detokenize", "id": 7, "ids": [10**6]},
        {"type": "dance", "id": 8},
    ]
    with runner() as peer:
        for command in bad:
            peer.send(command)
            failed = peer.until("failed", "finished")[-1]
            assert (failed["id"], failed["problem"]["code"]) == (command["id"], "invalid_request")
        peer.send({"type": "cancel", "id": 99}, submit(9, "a", max_tokens=1))
        assert peer.until("failed", "finished")[-1] == {"type": "finished", "id": 9}


def test_every_request_gets_one_terminal_event_however_it_is_cancelled(runner):
    with runner("--slots", "2") as peer:
        for number in range(200):
            peer.send(submit(number, "a" * (1 + number), max_tokens=3))
            peer.send({"type": "cancel", "id": max(0, number - number % 7)})
        ended = [peer.until("failed", "finished")[-1]["id"] for _ in range(200)]
        assert sorted(ended) == list(range(200))
        peer.send(submit(200, "last", max_tokens=1))
        assert {event.get("id", 200) for event in peer.until("finished")} == {200}


def test_a_runner_whose_events_are_not_read_keeps_them(runner):
    with runner() as peer:
        peer.send(*(submit(i, "a" * 2000, max_tokens=1) for i in range(200)))
        assert sorted(peer.until("finished")[-1]["id"] for _ in range(200)) == list(range(200))


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"\x00\x00\x00\x10abc", "torn frame"),
        (b"\xff\xff\xff\xff", "over the limit of 67,108,864"),
        (b"\x00\x00\x00\x01\xc1", "no command"),
    ],
)
def test_a_broken_frame_ends_the_runner_with_a_message(runner, data, cause):
    with runner() as peer:
        peer.write(data)
        peer.process.stdin.close()
        code, message = peer.last_words()
        assert code == "protocol_error" and cause in message


def test_another_version_is_refused(runner):
    with runner(greet=False) as peer:
        peer.send({"type": "hello", "version": 99})
        assert "version 2" in peer.last_words()[1]


def test_an_id_cannot_be_used_twice(runner):
    with runner() as peer:
        peer.send(submit(1, "a"), submit(1, "b"))
        assert "ids must increase" in peer.last_words()[1]


def test_the_end_of_input_ends_a_runner_that_is_stuck(tiny_model, monkeypatch):
    monkeypatch.setitem(os.environ, "SLOTWISE_FAULT", "")
    with peer_of(faulty_runner.__file__, tiny_model(), '{"threads": 1}') as peer:
        peer.send(submit(1, faulty_runner.TAR))
        while peer.until("stats")[-1].get("call_s", 0) < 0.2:
            pass
        peer.process.stdin.close()
        assert peer.process.wait() == 0
