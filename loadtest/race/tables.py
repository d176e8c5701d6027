"""The report, in Markdown."""

from collections.abc import Callable, Iterable, Iterator
from statistics import geometric_mean, median

from loadtest.race.runs import (
    LLAMA_SERVER,
    OPENVINO,
    SLOTWISE,
    SLOTWISE_GGML,
    Results,
    Run,
    Standing,
)
from loadtest.race.workloads import MAIN, SUMMARIZED, SWEEP, TIGHT

Figure = Callable[[Run], float | None]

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
TIMES = "\N{MULTIPLICATION SIGN}"
_DASH = "\N{EN DASH}"
# Those whom slotwise is given a ratio to.
RIVALS = {LLAMA_SERVER: "llama-server", OPENVINO: "OpenVINO", SLOTWISE_GGML: "--kernels ggml"}
_MOST_SLOWDOWN = 1.6
_MOST_STALL_S = 0.25


def report(results: Results) -> str:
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
            ours = [results.ratio(name, results.best(name, SLOTWISE), rival) for name in MAIN[:3]]
            if all(ours):
                mean = geometric_mean(filter(None, ours))
                parts.append(f"Geometric mean of the first three: {mean:.2f}{TIMES} {label}.")
    if bounds := list(_bounds(results)):
        parts += ["### Bounds", table("Experiment|Result|Detail", bounds)]
    for name in (*SUMMARIZED, *TIGHT, "stall", "copy", "no-copy"):
        if name in raced:
            rows = (_row(results, name, standing) for standing in results.standings(name))
            parts += [f"### {name}", table(_COLUMNS, rows)]
    if points := {name: str(clients) for name, clients in SWEEP.items() if name in raced}:
        rows = ([n, *_row(results, w, s)] for w, n in points.items() for s in results.standings(w))
        summary = _summary(results, "Clients", points)
        parts += ["### Sweep", summary, table(f"Clients|{_COLUMNS}", rows)]
    return "\n\n".join(parts) + "\n"


def outcome(run: Run) -> str:
    if run.verdict == "failed":
        return f"disqualified: {run.reason}"
    if run.verdict == "abandoned":
        return f"slower than {run.speed:,.1f}"
    return f"{run.speed:,.1f} tokens a second, in {run.took_s:.1f} s"


def _summary(results: Results, title: str, labels: dict[str, str]) -> str:
    rivals = [rival for rival in RIVALS if any(results.best(name, rival) for name in labels)]

    def row(name: str) -> list[str]:
        ours = results.best(name, SLOTWISE)
        cells = [labels[name], _speed(ours)]
        for rival in rivals:
            best = results.best(name, rival)
            setting = f", `{best.entrant.setting}`" if best and best.entrant.setting else ""
            cells += [
                _speed(best) + setting,
                _shown(results.ratio(name, ours, rival), ".2f", TIMES),
            ]
        return [*cells, f"{results.limit(name):,.0f}"]

    compared = "".join(f"{RIVALS[rival]}|Ratio to it|" for rival in rivals)
    return table(f"{title}|slotwise, tokens/s|{compared}ggml's limit", map(row, labels))


def _row(results: Results, workload: str, standing: Standing) -> list[str]:
    def shown(figure: Figure, form: str) -> str:
        return _shown(standing.median(figure), form)

    def with_tail(name: str, form: str) -> str:
        return f"{shown(FIGURES[name], form)} ({shown(FIGURES[f'{name} p99'], form)})"

    contender, setting = standing.entrant
    label = f"{contender} `{setting}`" if setting else contender
    if not standing.whole:
        return [label, str(len(standing.runs)), outcome(standing.runs[-1])]
    spoilt = [outcome(run) for run in standing.runs if run.verdict != "whole"]
    return [
        label,
        f"{len(standing.whole)}" + (f"; {len(spoilt)} more {spoilt[-1]}" if spoilt else ""),
        _speed(standing),
        _shown(results.ratio(workload, standing), ".2f", TIMES),
        with_tail("first", ".2f"),
        with_tail("gap", ",.1f"),
        shown(lambda run: run.output_tokens / run.chunks if run.chunks else None, ".2f"),
        shown(lambda run: run.output_tokens, ",.0f"),
        shown(FIGURES["prefilled"], ",.0f"),
        shown(FIGURES["memory"], ",.0f"),
        shown(lambda run: run.outside_share, ".1%"),
    ]


def _bounds(results: Results) -> Iterator[list[str]]:
    for name in TIGHT:
        roomy = results.best(name, SLOTWISE)
        for tight in results.standings(name):
            if roomy and tight.whole and tight.entrant.setting.startswith("--kv-tokens"):
                preemptions = _shown(tight.median(lambda run: run.preemptions), ",.0f")
                work = [
                    _shown(s.median(lambda r: r.computed_tokens), ",.0f") for s in (tight, roomy)
                ]
                yield [
                    name,
                    f"{tight.speed / roomy.speed:.0%} of the roomy speed",
                    f"{tight.whole[0].pool:,} cells, {preemptions} preemptions, "
                    f"{work[0]} tokens computed against {work[1]}",
                ]
    if stall := results.best("stall", SLOTWISE):
        runs = stall.whole
        times_s = [(r.prompt_beside_s, r.prompt_alone_s) for r in runs]
        if slowdowns := [beside / alone for beside, alone in times_s if beside and alone]:
            yield [
                "stall: the long prompt",
                f"{median_and_range(slowdowns, '.2f')} times as long as alone",
                f"at most {_MOST_SLOWDOWN}; "
                f"{_shown(stall.median(lambda run: run.prompt_alone_s), '.2f')} s alone",
            ]
        if gaps_s := [run.stall_s for run in runs if run.stall_s is not None]:
            yield [
                "stall: the stream",
                f"a longest gap of {median_and_range(gaps_s, '.3f')} s",
                f"at most {_MOST_STALL_S} s",
            ]
    if (copy := results.best("copy", SLOTWISE)) and (plain := results.best("no-copy", SLOTWISE)):
        ratio = results.ratio("copy", copy)
        yield [
            "copy",
            f"{copy.speed / plain.speed:.2f}{TIMES} the speed on ordinary text",
            (f"{ratio:.2f}{TIMES} the best llama-server; " if ratio else "")
            + f"at least {min(r.copied_share or 0 for r in copy.whole):.0%} of each answer copied",
        ]


def _speed(standing: Standing | None) -> str:
    return median_and_range([run.speed for run in standing.whole]) if standing else _DASH


def median_and_range(values: list[float], form: str = ",.1f") -> str:
    spread = f" ({min(values):{form}}{_DASH}{max(values):{form}})" if len(values) > 1 else ""
    return f"{median(values):{form}}{spread}"


def _shown(value: float | None, form: str, unit: str = "") -> str:
    return _DASH if value is None else f"{value:{form}}{unit}"


def table(columns: str, rows: Iterable[list[str]]) -> str:
    head = columns.split("|")
    padded = (row + [""] * (len(head) - len(row)) for row in rows)
    lines = [head, ["---"] * len(head), *padded]
    return "\n".join(f"| {' | '.join(c.replace('|', '/') for c in line)} |" for line in lines)
