import os
import pty
import re
import signal

from slotwise_protocol.framing import FrameReader, decode_events, encode
from slotwise_protocol.messages import VERSION, Hello, Ready, Stats
from tests.cli.command import SAY_A, child_pids, finish, slotwise, start
from tests.waiting import is_gone


def test_one_answer_reports_its_shifts(tiny_model):
    done = slotwise("run", tiny_model(), "hi", "--ctx", 64, "--max-tokens", 50, *SAY_A)
    assert (done.returncode, done.stdout) == (0, b"A" * 50 + b"\n")
    assert "shifted once" in done.stderr


def test_a_piped_prompt_over_the_window_is_refused(tiny_model):
    done = slotwise("run", tiny_model(), "--raw", "--ctx", 64, stdin=b"x" * 100)
    assert (done.returncode, done.stdout) == (1, b"")
    assert re.fullmatch(r"slotwise: .*\b64 tokens.*\b100 tokens.*\n", done.stderr)


def test_a_chat_keeps_history_and_survives_an_interrupted_answer(tiny_model):
    keyboard, terminal = pty.openpty()
    process = start("run", tiny_model(), "--ctx", 2048, *SAY_A, stdin=terminal, bufsize=0)
    seen = bytearray()

    def read_until(text):
        seen.clear()
        while text not in seen:
            seen.extend(chunk := process.stdout.read(4096))
            assert chunk, process.stderr.read()

    os.write(keyboard, b"x" * 1500 + b"\n")
    read_until(b"AAA")
    runners = child_pids(process)
    os.killpg(process.pid, signal.SIGINT)
    read_until(b">>> ")
    # Only with the history is this over the window.
    os.write(keyboard, b"y" * 1500 + b"\n")
    read_until(b"AAA")
    os.killpg(process.pid, signal.SIGINT)
    read_until(b">>> ")
    os.write(keyboard, b"\x04")
    done = finish(process, None)
    os.close(keyboard)
    os.close(terminal)
    assert done.returncode == 0
    assert done.stderr.count("truncated") == 1
    assert all(map(is_gone, runners))


def test_runner_writes_nothing_but_the_wire(tiny_model):
    process = start("runner", tiny_model(), "--slots", 3, "--ctx", 99, bufsize=0)
    process.stdin.write(encode(Hello(VERSION)))
    reader, events = FrameReader(), []
    while len(events) < 2:
        data = process.stdout.read(4096)
        assert data, process.stderr.read()
        events += [event for body in reader.feed(data) for event in decode_events(body)]
        events = [event for event in events if not isinstance(event, Stats)]
    assert finish(process).returncode == 0
    assert events[0] == Hello(VERSION)
    assert isinstance(events[1], Ready)
    assert (events[1].slots, events[1].window) == (3, 99)
