"""The race's report, in Markdown."""

from collections.abc import Callable, Iterator
from statistics import geometric_mean

from loadtest.figures import DASH, TIMES, cell, median_and_range, table
from loadtest.race.results import Contender, EntrantRuns, RaceResults, RaceRun
from loadtest.race.workloads import MAIN, SUMMARIZED, SWEEP, TIGHT

Figure = Callable[[RaceRun], float | None]

FIGURES: dict[str, Figure] = {
    "first": lambda r: r.first_token_s.median if r.first_token_s else None,
    "first p99": lambda r: r.first_token_s.p99 if r.first_token_s else None,
    "gap": lambda r: 1000 * r.gap_s.median if r.gap_s else None,
    "gap p99": lambda r: 1000 * r.gap_s.p99 if r.gap_s else None,
    "prefilled": lambda r: r.prefilled_tokens,
    "memory": lambda r: r.peak_bytes and r.peak_bytes / 2**20,
}
_COLUMNS = (
    "Contender|Runs|Tokens/s (range)|Ratio|First token, s (p99)|Gap, ms (p99)|Tokens a chunk|"
    "Tokens made|Prefilled|Peak MiB|Outside decode"
)
# Those whom slotwise is given a ratio to.
RIVALS: dict[Contender, str] = {
    "llama-server": "llama-server",
    "openvino": "OpenVINO",
    "slotwise-ggml": "--kernels ggml",
}
_MOST_SLOWDOWN = 1.6
_MOST_STALL_S = 0.25


def report(results: RaceResults) -> str:
    c = results.runs[0].conditions
    scaled = f", scaled by {c.scale:g}" if c.scale != 1 else ""
    parts = [
        f"{c.model} on {c.machine}; threads: {c.threads}. {c.size.upper()} size{scaled}, "
        f"seed {c.seed}. ggml's peak prefill rate is {results.prefill_rate:,.0f} tokens a "
        "second. Figures are medians over runs, and each peer is on its best setting. "
        "A ratio with no other name is to llama-server."
    ]
    raced = {run.workload for run in results.runs}
    if names := [name for name in SUMMARIZED if name in raced]:
        parts += ["### Summary", _summary(results, "Workload", {name: name for name in names})]
        for rival, label in RIVALS.items():
            ours = [results.ratio(name, results.best(name, "slotwise"), rival) for name in MAIN[:3]]
            if all(ours):
                mean = geometric_mean(filter(None, ours))
                parts.append(f"Geometric mean of the first three: {mean:.2f}{TIMES} {label}.")
    if bounds := list(_bounds(results)):
        parts += ["### Bounds", table("Experiment|Result|Detail", bounds)]
    for name in (*SUMMARIZED, *TIGHT, "stall", "copy", "no-copy"):
        if name in raced:
            rows = (_row(results, name, entry) for entry in results.ranking(name))
            parts += [f"### {name}", table(_COLUMNS, rows)]
    if points := {name: str(clients) for name, clients in SWEEP.items() if name in raced}:
        rows = ([n, *_row(results, w, s)] for w, n in points.items() for s in results.ranking(w))
        summary = _summary(results, "Clients", points)
        parts += ["### Sweep", summary, table(f"Clients|{_COLUMNS}", rows)]
    return "\n\n".join(parts) + "\n"


def _summary(results: RaceResults, title: str, labels: dict[str, str]) -> str:
    rivals = [rival for rival in RIVALS if any(results.best(name, rival) for name in labels)]

    def row(name: str) -> list[str]:
        ours = results.best(name, "slotwise")
        cells = [labels[name], _speed(ours)]
        for rival in rivals:
            best = results.best(name, rival)
            setting = f", `{best.entrant.setting}`" if best and best.entrant.setting else ""
            ratio = cell(results.ratio(name, ours, rival), ".2f", TIMES)
            cells += [_speed(best) + setting, ratio]
        return [*cells, f"{results.limit(name):,.0f}"]

    compared = "".join(f"{RIVALS[rival]}|Ratio to it|" for rival in rivals)
    return table(f"{title}|slotwise, tokens/s|{compared}ggml's limit", map(row, labels))


def _row(results: RaceResults, workload: str, entry: EntrantRuns) -> list[str]:
    def shown(figure: Figure, form: str) -> str:
        return cell(entry.median(figure), form)

    def with_tail(name: str, form: str) -> str:
        return f"{shown(FIGURES[name], form)} ({shown(FIGURES[f'{name} p99'], form)})"

    contender, setting = entry.entrant
    label = f"{contender} `{setting}`" if setting else contender
    if not entry.whole:
        return [label, str(len(entry.runs)), entry.runs[-1].summary()]
    others = [run.summary() for run in entry.runs if run.verdict != "whole"]
    return [
        label,
        f"{len(entry.whole)}" + (f"; {len(others)} more {others[-1]}" if others else ""),
        _speed(entry),
        cell(results.ratio(workload, entry), ".2f", TIMES),
        with_tail("first", ".2f"),
        with_tail("gap", ",.1f"),
        shown(lambda run: run.output_tokens / run.chunks if run.chunks else None, ".2f"),
        shown(lambda run: run.output_tokens, ",.0f"),
        shown(FIGURES["prefilled"], ",.0f"),
        shown(FIGURES["memory"], ",.0f"),
        shown(lambda run: run.outside_share, ".1%"),
    ]


def _bounds(results: RaceResults) -> Iterator[list[str]]:
    for name in TIGHT:
        roomy = results.best(name, "slotwise")
        for tight in results.ranking(name):
            if roomy and tight.whole and tight.entrant.setting.startswith("--kv-tokens"):
                preemptions = cell(tight.median(lambda run: run.preemptions), ",.0f")
                work = [cell(s.median(lambda r: r.computed_tokens), ",.0f") for s in (tight, roomy)]
                yield [
                    name,
                    f"{tight.speed / roomy.speed:.0%} of the roomy speed",
                    f"{tight.whole[0].pool:,} cells, {preemptions} preemptions, "
                    f"{work[0]} tokens computed against {work[1]}",
                ]
    if stall := results.best("stall", "slotwise"):
        times_s = [(r.prompt_beside_s, r.prompt_alone_s) for r in stall.whole]
        if slowdowns := [beside / alone for beside, alone in times_s if beside and alone]:
            yield [
                "stall: the long prompt",
                f"{median_and_range(slowdowns, '.2f')} times as long as alone",
                f"at most {_MOST_SLOWDOWN}; "
                f"{cell(stall.median(lambda run: run.prompt_alone_s), '.2f')} s alone",
            ]
        if gaps_s := [run.stall_s for run in stall.whole if run.stall_s is not None]:
            yield [
                "stall: the stream",
                f"a longest gap of {median_and_range(gaps_s, '.3f')} s",
                f"at most {_MOST_STALL_S} s",
            ]
    if (copy := results.best("copy", "slotwise")) and (
        plain := results.best("no-copy", "slotwise")
    ):
        ratio = results.ratio("copy", copy)
        yield [
            "copy",
            f"{copy.speed / plain.speed:.2f}{TIMES} the speed on ordinary text",
            (f"{ratio:.2f}{TIMES} the best llama-server; " if ratio else "")
            + f"at least {min(r.copied_share or 0 for r in copy.whole):.0%} of each answer copied",
        ]


def _speed(entry: EntrantRuns | None) -> str:
    return median_and_range([run.speed for run in entry.whole]) if entry else DASH
