import asyncio
import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import pytest

from loadtest.figures import Spread
from loadtest.program import CannotRun
from loadtest.race.clients import Overtime, Reply, drive
from loadtest.race.corpus import Text
from loadtest.race.dialects import OllamaAnswer, OpenAI
from loadtest.race.heat import add_replies
from loadtest.race.plots import draw
from loadtest.race.random_model import Shape, write_model
from loadtest.race.runs import CONTENDERS, Conditions, Entrant, Journal, Results, Run
from loadtest.race.schedule import Schedule
from loadtest.race.tables import TIMES, report
from loadtest.race.workloads import Request, Workload
from loadtest.wholeness import NotWhole, Usage
from tests.loadtest.mock_server import HANG, mock_server
from tests.server import environment

CONDITIONS = Conditions("m.gguf", "cpu", 1.0, 0, 2, "digest", "a machine")
REQUEST = Request(Text("abc", (1, 2, 3)), max_tokens=3, seed=1)
UNIQUE = Workload("unique", 32, [REQUEST], REQUEST)


def made_up(contender, setting, took_s, workload="unique", **fields):
    usual = {"race": "first", "verdict": "whole", "output_tokens": 1000, "chunks": 800}
    return Run(
        conditions=CONDITIONS,
        workload=workload,
        entrant=Entrant(contender, setting),
        asked_tokens=1000,
        distinct_tokens=4000,
        prefill_rate=1200,
        took_s=took_s,
        first_token_s=Spread(9, 0.5, 2, 3),
        gap_s=Spread(9, 0.02, 0.3, 0.4),
        peak_bytes=300 * 2**20,
        **usual | fields,
    )


def plain_report(runs):
    return report(Results(runs)).replace(TIMES, "x").replace("\N{EN DASH}", "-")


RUNS = [
    made_up("slotwise", "", 1, race="before tuning"),
    made_up("llama-server", "-np 8", 10, race="before tuning"),
    made_up("llama-server", "-np 32", 11.5, verdict="abandoned"),
    made_up("llama-server", "-np 4 -kvu", 0, verdict="failed", reason="no usage"),
    *(made_up("slotwise", "", s, prefilled_tokens=3000, outside_share=0.031) for s in (4, 5, 8)),
    made_up("slotwise", "", 0.1, verdict="failed", reason="HTTP 500"),
    made_up("slotwise", "", 10, "tight", race="later"),
    made_up("slotwise", "--kv-tokens 1472", 12.5, "tight", pool=1536, preemptions=7),
    made_up("ollama", "8 slots", 10, output_tokens=600),
    made_up("openvino", "", 8),
    made_up("slotwise-ggml", "", 20),
    made_up("slotwise", "", 10, "short"),
    made_up("openvino", "", 12.5, "short"),
    made_up("slotwise", "", 5, "stall", prompt_alone_s=2, prompt_beside_s=3, stall_s=0.125),
    made_up("slotwise", "", 2, "copy", copied_share=0.97),
    made_up("slotwise", "", 3, "no-copy"),
    made_up("slotwise", "", 4, "sweep-1"),
    made_up("slotwise", "", 2, "sweep-16"),
]


@pytest.mark.parametrize(
    "row",
    [
        "| unique | 200.0 (125.0-250.0) | 100.0, `-np 8` | 2.00x | 125.0 | 1.60x | 50.0 | 4.00x |",
        "| short | 100.0 | - | - | 80.0 | 1.25x | - | - | 300 |",
        "| slotwise | 3; 1 more disqualified: HTTP 500 | 200.0 (125.0-250.0) | 2.00x "
        "| 0.50 (2.00) | 20.0 (300.0) | 1.25 | 1,000 | 3,000 | 300 | 3.1% |",
        "| llama-server `-np 32` | 1 | slower than 87.0 |",
        "| llama-server `-np 4 -kvu` | 1 | disqualified: no usage |",
        "| ollama `8 slots` | 1 | 60.0 | 0.60x |",
        "| tight | 80% of the roomy speed | 1,536 cells, 7 preemptions",
        "| stall: the long prompt | 1.50 times as long as alone | at most 1.6; 2.00 s alone |",
        "| stall: the stream | a longest gap of 0.125 s | at most 0.25 s |",
        "| copy | 1.50x the speed on ordinary text | at least 97% of each answer copied |",
        "| 16 | 500.0 | 300 |",
    ],
)
def test_the_report(row):
    assert row in plain_report(RUNS)


def test_plots_are_small_and_keep_their_text(tmp_path):
    draw(Results(RUNS), tmp_path)
    texts = {e.text for e in ElementTree.parse(tmp_path / "race.svg").iter() if e.text}
    assert {f"2.00{TIMES} llama-server", f"1.60{TIMES} OpenVINO", "short", "Ollama"} <= texts
    assert ">Clients<" in (tmp_path / "sweep.svg").read_text()
    assert all(path.stat().st_size < 80_000 for path in tmp_path.iterdir())


def test_a_folder_keeps_its_runs_and_refuses_other_conditions(tmp_path):
    Journal(tmp_path / "runs").add(RUNS[0])
    journal = Journal(tmp_path / "runs")
    assert journal.runs == RUNS[:1]
    with pytest.raises(CannotRun, match="has threads 2, not 4"):
        journal.check(Conditions("m.gguf", "cpu", 1.0, 0, 4, "digest", "a machine"))


def test_settings_are_scouted_once_and_then_the_best_alternates_with_slotwise():
    times_s = {"-np 8": 20, "-np 4 -kvu": 10, "-np 32": 11, "-np 32 -kvu": 50, "paced": 9}
    results, order = Results([]), []

    def run(entrant, limit_s):
        order.append((entrant.setting or entrant.contender, limit_s))
        took_s = times_s.get(entrant.setting, 5)
        verdict = "abandoned" if limit_s and took_s > limit_s else "whole"
        results.runs.append(made_up(*entrant, min(took_s, limit_s or took_s), verdict=verdict))

    schedule = Schedule(["unique"], CONTENDERS, "cpu", repeats=3, ollama_repeats=1, settings=[])
    schedule.play(UNIQUE, results, run)
    assert order[:6] == [
        ("-np 8", None),
        ("-np 4 -kvu", 23),
        ("-np 32", 11.5),
        ("-np 32 -kvu", 11.5),
        ("paced", None),
        ("eager", None),
    ]
    ours, peers = ["slotwise", "slotwise-ggml"], ["-np 4 -kvu", "eager"]
    assert [name for name, _ in order[6:]] == [*ours, *peers, "8 slots", *ours, *peers, *ours]

    order.clear()
    replace(schedule, contenders=["slotwise", "llama-server"], repeats=2).play(UNIQUE, results, run)
    assert order == [(name, None) for name in ["slotwise", "-np 4 -kvu"] * 2]

    order.clear()
    replace(schedule, chosen=["tight"], repeats=1).play(replace(UNIQUE, name="tight"), results, run)
    assert order == [("slotwise", None), ("--kv-tokens 48", None)]


def test_tokens_are_counted_from_usage_and_chunks_without_text_are_passed_over():
    answer, usage = OpenAI().answer(REQUEST), {"prompt_tokens": 3, "completion_tokens": 3}
    usage |= {"total_tokens": 6, "prompt_tokens_details": {"cached_tokens": 2}}
    for text, reason in ("a", None), ("", None), ("b", None), ("", "length"):
        chunk = {"choices": [{"index": 0, "text": text, "finish_reason": reason}], "usage": usage}
        answer.feed(b"data: %b\n\n" % json.dumps(chunk).encode())
    answer.feed(b"data: [DONE]\n\n")
    assert answer.texts == ["a", "b"]
    run = made_up("slotwise", "", 0)
    add_replies(run, UNIQUE, [Reply(REQUEST, 10, [11, 11.5], 12, "ab", answer.finish())])
    assert (run.speed, run.chunks, run.prefilled_tokens) == (1.5, 2, 1)
    assert (run.first_token_s.median, run.gap_s.median) == (1, 0.5)


@pytest.mark.parametrize(
    ("last", "fault"),
    [
        ({"done_reason": "stop", "eval_count": 2}, None),
        ({"done_reason": "length", "eval_count": 2}, "not as many tokens"),
        ({"response": "b"}, "without a done_reason"),
    ],
)
def test_ollama_may_stop_early_but_not_be_cut(last, fault):
    answer = OllamaAnswer(REQUEST)
    answer.feed(b'{"response": "a"}\n%b\n' % json.dumps(last).encode())
    if fault:
        with pytest.raises(NotWhole, match=fault):
            answer.finish()
    else:
        assert answer.finish().completion_tokens == 2


def test_a_stall_is_the_longest_gap_while_the_long_prompt_runs():
    run, usage = made_up("slotwise", "", 0), Usage(3, 3, 6)
    stall = replace(UNIQUE, intruder=REQUEST)
    intruder = Reply(REQUEST, 12.5, [25], 25, "", usage)
    stream = Reply(REQUEST, 0, [0, 10, 12, 13, 20, 29, 40], 40, "", usage)
    add_replies(run, stall, [intruder, stream])
    assert (run.stall_s, run.prompt_beside_s) == (9, 12.5)
    with pytest.raises(NotWhole, match="stream ended before the long prompt"):
        add_replies(run, stall, [intruder, replace(stream, chunks_at=[0, 10, 13, 20])])


def test_a_run_ends_at_its_limit():
    with mock_server(lambda body: [HANG]) as server, pytest.raises(Overtime):
        asyncio.run(drive(server.url, OpenAI(), UNIQUE, limit_s=0.05))


def test_an_answer_that_loops_over_a_phrase_is_no_copy():
    run, request = made_up("slotwise", "", 0), replace(REQUEST, original="a b c d e f g h i j")
    add_replies(run, UNIQUE, [Reply(request, 0, [1], 1, "a b c d e f g h", Usage(3, 3, 6))])
    assert run.copied_share == 1
    with pytest.raises(NotWhole, match="copied only 50%"):
        add_replies(run, UNIQUE, [Reply(request, 0, [1], 1, "a b c d a b c d", Usage(3, 3, 6))])


def run_on_a_toy_model(folder, module, *flags):
    model = folder / "toy.gguf"
    write_model(model, Shape(layers=2, width=64, ffn_width=96, heads=4, kv_heads=2, vocabulary=999))
    done = subprocess.run(
        [sys.executable, "-m", module, model, "--scale=0.1", "--repeats=1", "--threads=1", *flags],
        cwd=Path(__file__).parents[2],
        env=environment(folder),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_every_interface_is_timed_on_both_kernels(tmp_path):
    printed = run_on_a_toy_model(tmp_path, "loadtest.race.interfaces")
    rows = [line.strip("| ").split(" | ") for line in printed.splitlines()[2:]]
    assert [row[0] for row in rows] == [
        "`slotwise batch`, with loading",
        "`model.map`",
        *(
            f"`{way}`, {length} texts"
            for way in ("model.embed", "/v1/embeddings")
            for length in ("short", "long")
        ),
    ]
    assert all(float(rate.replace(",", "")) > 0 for row in rows for rate in row[1:3])


def test_a_real_race_of_slotwise_alone(tmp_path):
    flags = ("--workloads=fewshot", "--out", tmp_path / "out")
    printed = run_on_a_toy_model(tmp_path, "loadtest.race", *flags)
    (run,) = Journal(tmp_path / "out/runs.jsonl").runs
    assert (run.verdict, run.output_tokens) == ("whole", run.asked_tokens)
    # Six requests share 100 tokens.
    assert 100 < run.prefilled_tokens < 6 * 100
    assert run.prefilled_tokens <= run.computed_tokens
    assert printed == (tmp_path / "out/report.md").read_text()
    assert f"| fewshot | {run.speed:,.1f} |" in printed
    assert (tmp_path / "out/race.svg").exists()
