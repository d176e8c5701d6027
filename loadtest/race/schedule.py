"""Who runs what, and in which order: scouting first, then rounds in which contenders alternate."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from loadtest.race.contenders import OLLAMA_SLOTS, OPENVINO_SETTINGS, llama_settings
from loadtest.race.runs import (
    LLAMA_SERVER,
    OLLAMA,
    OPENVINO,
    SLOTWISE,
    SLOTWISE_GGML,
    Entrant,
    Results,
)
from loadtest.race.workloads import SUMMARIZED, SWEEP, TIGHT, Workload

CHOICES = (*SUMMARIZED, *TIGHT, "stall", "copy", *SWEEP)
ABANDON_AT = 1.15


@dataclass(frozen=True)
class Schedule:
    chosen: Sequence[str]
    contenders: Sequence[str]
    size: str
    repeats: int
    ollama_repeats: int
    # In place of the usual ones.
    settings: Sequence[str]

    def workloads(self) -> list[str]:
        """An experiment brings along the workload that it is compared with."""
        names = list(dict.fromkeys(self.chosen))
        return names + ["no-copy"] * ("copy" in names)

    def play(
        self,
        workload: Workload,
        results: Results,
        run: Callable[[Entrant, float | None], object],
    ) -> None:
        """`run` takes the time after which to abandon a run, and adds to the results."""
        name, first = workload.name, len(results.runs)
        peers = name in self.chosen and name not in ("stall", *TIGHT)
        counts: dict[Entrant, int] = {}
        if SLOTWISE in self.contenders:
            counts[Entrant(SLOTWISE)] = self.repeats
            if name in TIGHT:
                counts[Entrant(SLOTWISE, f"--kv-tokens {workload.tight_pool}")] = self.repeats
        rivals = [c for c in self.contenders if peers and (c == LLAMA_SERVER or name != "copy")]
        if SLOTWISE_GGML in rivals:
            counts[Entrant(SLOTWISE_GGML)] = self.repeats
        for peer in (c for c in (LLAMA_SERVER, OPENVINO) if c in rivals):
            for entrant in self._unscouted(peer, workload, results):
                # OpenVINO's two settings are both worth a figure, so neither is abandoned.
                best = results.best(name, peer) if peer == LLAMA_SERVER else None
                best_s = best.median(lambda run: run.took_s) if best else None
                run(entrant, best_s and ABANDON_AT * best_s)
            if best := results.best(name, peer):
                scouted = any(r.entrant == best.entrant for r in results.runs[first:])
                counts[best.entrant] = self.repeats - scouted
        if OLLAMA in rivals:
            counts[Entrant(OLLAMA, f"{OLLAMA_SLOTS} slots")] = self.ollama_repeats
        for turn in range(max(counts.values(), default=0)):
            for entrant, count in counts.items():
                if turn < count:
                    run(entrant, None)

    def _unscouted(self, peer: str, workload: Workload, results: Results) -> list[Entrant]:
        standings = results.standings(workload.name)
        known = {s.entrant for s in standings if any(r.verdict != "failed" for r in s.runs)}
        given = [setting.replace("CLIENTS", str(workload.clients)) for setting in self.settings]
        settings = (
            OPENVINO_SETTINGS if peer == OPENVINO else given or llama_settings(workload, self.size)
        )
        entrants = (Entrant(peer, setting) for setting in settings)
        return [entrant for entrant in dict.fromkeys(entrants) if entrant not in known]
