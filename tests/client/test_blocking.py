import inspect
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import count, islice

import pytest
from anyio.from_thread import BlockingPortal

import slotwise
from slotwise import BlockingModel, ErrorCode, Model, SlotwiseError
from slotwise.client import opening
from tests.waiting import block_until, is_gone

SHORT = {"max_tokens": 4, "ignore_eos": True, "raw": True, "seed": 1}
ENDLESS = {"ignore_eos": True, "shift": True, "max_tokens": 10**9}
SMALL = {"threads": 1, "kv_tokens": 256}


def test_the_methods_are_those_of_the_async_model():
    for name in (name for name in vars(Model) if not name.startswith("_")):
        ours, theirs = (inspect.signature(getattr(cls, name)) for cls in (BlockingModel, Model))
        assert ours.parameters == theirs.parameters, name


async def test_it_works_where_a_loop_is_running(blocking):
    answer = blocking.generate("hi", **SHORT)
    with blocking.stream("hi", **SHORT) as deltas:
        assert [token for delta in deltas for token in delta.tokens] == answer.choices[0].tokens
        assert deltas.answer().choices == answer.choices
    assert blocking.detokenize(blocking.tokenize("hi", raw=True)) == "hi"
    assert blocking.embed(iter("abc")).shape == (3, 64)


def test_a_whole_table_is_not_taken_for_its_column_names(blocking):
    class Frame:
        """As pandas has it."""

        columns = ("question",)

        def __iter__(self):
            return iter(self.columns)

    for table in ({"question": ["a", "b"]}, Frame()):
        for method in (blocking.map, blocking.embed):
            with pytest.raises(SlotwiseError, match=r"one column, as in data\['question'\]"):
                method(table)


def test_a_signal_while_the_loop_starts_is_not_held_up(tiny_model, monkeypatch):
    async def interrupted_start(portal, start=BlockingPortal.__aenter__):
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return await start(portal)

    monkeypatch.setattr(BlockingPortal, "__aenter__", interrupted_start)
    with pytest.raises(KeyboardInterrupt):
        slotwise.load(tiny_model(), **SMALL)


def test_threads_call_at_once(blocking):
    def sizes(start):
        prompts = ("a" * size for size in range(start, start + 10))
        return [answer.prompt_tokens for answer in blocking.map(prompts, **SHORT)]

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(sizes, range(1, 7))) == [list(range(i, i + 10)) for i in range(1, 7)]


def test_the_input_runs_on_the_callers_thread_so_maps_chain(blocking):
    threads = set()

    def longer():
        for answer in blocking.map(("a" * size for size in count(1)), **SHORT):
            threads.add(threading.current_thread())
            yield "b" * 2 * answer.prompt_tokens

    answers = islice(blocking.map(longer(), **SHORT), 20)
    assert [answer.prompt_tokens for answer in answers] == list(range(2, 42, 2))
    assert threads == {threading.current_thread()}


def test_an_async_input_and_an_input_that_raises(blocking):
    async def prompts():
        yield "abc"

    assert [answer.prompt_tokens for answer in blocking.map(prompts(), **SHORT)] == [3]
    answers = blocking.map((row["q"] for row in [{"q": "ab"}, {}]), **SHORT)
    assert next(answers).prompt_tokens == 2
    with pytest.raises(KeyError):
        next(answers)


def read_stream(model):
    with model.stream("hi", **ENDLESS) as deltas:
        list(deltas)


@pytest.mark.parametrize(
    "call",
    [
        lambda m: m.generate("hi", **ENDLESS),
        lambda m: list(m.map(["a"] * 99, **ENDLESS)),
        read_stream,
    ],
    ids=["generate", "map", "stream"],
)
def test_ctrl_c_cancels_the_call_and_leaves_the_model(blocking, call):
    calls = blocking.supervisor.backlog.calls
    block_until(lambda: not calls)

    def interrupt():
        block_until(lambda: any(each.completion_tokens > 20 for each in list(calls)))
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            threading.Thread(target=interrupt).start()
            call(blocking)
    finally:
        signal.signal(signal.SIGINT, earlier)
    block_until(lambda: not calls)
    assert (blocking.generate("hi", **SHORT).completion_tokens, blocking.restarts) == (4, 0)


def test_a_model_outlives_the_thread_that_loaded_it_and_closing_ends_its_calls(tiny_model):
    with ThreadPoolExecutor(1) as pool:
        model = pool.submit(slotwise.load, tiny_model(), **SMALL).result()
    assert (model.generate("hi", **SHORT).completion_tokens, model.restarts) == (4, 0)
    runner = model.pid
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(model.generate, "hi", **ENDLESS)
        block_until(lambda: model.supervisor.backlog.calls)
        model.close()
    assert is_gone(runner) and running.exception().code == ErrorCode.UNAVAILABLE
    model.close()
    with pytest.raises(SlotwiseError, match="closed"):
        model.generate("hi")


def test_a_model_ends_when_dropped_and_at_exit_and_refuses_a_fork(tiny_model):
    program = f"""
import os, psutil, slotwise
load = lambda: slotwise.load({str(tiny_model())!r}, **{SMALL})
print(psutil.pid_exists(load().pid), flush=True)
model = load()
if not os.fork():
    try:
        model.generate("hi")
    except slotwise.SlotwiseError as error:
        print(error.code)
    raise SystemExit
os.wait()
unfinished = model.map(iter(lambda: "hi", None), max_tokens=1)
next(unfinished)
print(model.pid)
"""
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", program]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    dropped, forked, runner = done.stdout.split()
    assert (dropped, forked, done.stderr) == ("False", "unavailable", "")
    assert is_gone(int(runner))


def test_a_download_is_shown_and_a_failed_load_leaves_no_thread(monkeypatch, capsys, tmp_path):
    def download(name, settings, progress):
        for done_bytes in (0, 1, 50_000_000, 100_000_000):
            progress(f"Downloading {name}", done_bytes, 100_000_000)
        return tmp_path / "gone.gguf", settings

    monkeypatch.setattr(opening, "resolve_model", download)
    threads = set(threading.enumerate())
    with pytest.raises(SlotwiseError, match=r"There is no file .*gone\.gguf"):
        slotwise.load("org/repo")
    lines = [f"Downloading org/repo: {percent}% of 100 MB" for percent in (0, 50, 100)]
    assert capsys.readouterr().err.splitlines() == lines
    # anyio ends an idle worker of its own within seconds.
    assert {each.name for each in set(threading.enumerate()) - threads} <= {"AnyIO worker thread"}
