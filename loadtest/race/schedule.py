"""Who runs what, and in which order: scouting first, then rounds in which contenders alternate."""

from argparse import Namespace
from collections.abc import Callable

from loadtest.race.results import CONTENDERS, Entrant, RaceResults
from loadtest.race.workloads import SUMMARIZED, SWEEP, TIGHT, Workload
from loadtest.servers import OLLAMA_SLOTS

CHOICES = (*SUMMARIZED, *TIGHT, "stall", "copy", *SWEEP)
_ABANDON_AT = 1.15
_OPENVINO_SETTINGS = ("paced", "eager")


def play(
    options: Namespace,
    workload: Workload,
    results: RaceResults,
    run: Callable[[Entrant, float | None], object],
) -> None:
    """`run` takes the time after which to abandon a run, and adds to the results."""
    name, first = workload.name, len(results.runs)
    rivals = [] if name in ("stall", "no-copy", *TIGHT) else options.contenders
    if name == "copy":
        rivals = [contender for contender in rivals if contender == "llama-server"]
    counts: dict[Entrant, int] = {}
    if "slotwise" in options.contenders:
        counts[Entrant("slotwise")] = options.repeats
        if name in TIGHT:
            counts[Entrant("slotwise", f"--kv-tokens {workload.tight_pool}")] = options.repeats
    if "slotwise-ggml" in rivals:
        counts[Entrant("slotwise-ggml")] = options.repeats
    for peer in (c for c in CONTENDERS if c in rivals and c in ("llama-server", "openvino")):
        settings = _OPENVINO_SETTINGS if peer == "openvino" else _llama_settings(options, workload)
        for entrant in (Entrant(peer, setting) for setting in dict.fromkeys(settings)):
            if entrant not in _scouted(results, name):
                # OpenVINO's two settings are both worth a figure, so neither is abandoned.
                best = results.best(name, peer) if peer == "llama-server" else None
                best_s = best.median(lambda run: run.took_s) if best else None
                run(entrant, best_s and _ABANDON_AT * best_s)
        if best := results.best(name, peer):
            just_scouted = any(r.entrant == best.entrant for r in results.runs[first:])
            counts[best.entrant] = options.repeats - just_scouted
    if "ollama" in rivals:
        counts[Entrant("ollama", f"{OLLAMA_SLOTS} slots")] = options.ollama_repeats
    for turn in range(max(counts.values(), default=0)):
        for entrant, count in counts.items():
            if turn < count:
                run(entrant, None)


def _scouted(results: RaceResults, name: str) -> set[Entrant]:
    return {e.entrant for e in results.ranking(name) if any(r.verdict != "failed" for r in e.runs)}


def _llama_settings(options: Namespace, workload: Workload) -> list[str]:
    """The likely winner comes first, so that the others are abandoned early."""
    n, size = workload.clients, options.size
    if options.llama_setting:
        return [setting.replace("CLIENTS", str(n)) for setting in options.llama_setting]
    if workload.name == "copy":
        settings = ["-np 1", "-np 1 --spec-type ngram-simple"]
    elif workload.name in SWEEP:
        widths = min(n, 32), min(n, 8), n
        settings = [f"-np {width}{pool}" for width in widths for pool in (" -kvu", "")]
    else:
        few, many = ["-np 4 -kvu", "-np 8"], [f"-np {n}", f"-np {n} -kvu"]
        if n == 1 or size == "gpu" or workload.name == "short":
            settings = many + [f"-np {n // 4}"] * (n > 32) + few
        else:
            settings = (few[::-1] if workload.name == "unique" else few) + many
    if workload.name == "single":
        settings.append("-np 1 --spec-type ngram-simple")
    endings = ("", " -bs") if size == "gpu" else ("",)
    return [setting + end for setting in settings for end in endings]
