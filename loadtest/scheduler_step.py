"""Times the scheduler alone, with every slot running and thousands waiting."""

import random
import statistics
import time
from array import array

from slotwise.engine.core.costs import Costs, Work
from slotwise.engine.core.limits import Limits
from slotwise.engine.core.scheduler import Scheduler
from slotwise.engine.core.sequence import Request, Sequence

SLOTS, WAITING, STEPS = 256, 5000, 3000


def main() -> None:
    rng = random.Random(0)
    costs = Costs(Work(12, 1, 0.3, 0.002, 0.001, 0), tile_tokens=0)
    scheduler = Scheduler(
        Limits(cells=131_072, slots=SLOTS, batch_tokens=512, batch_outputs=SLOTS, costs=costs)
    )
    preamble = rng.choices(range(50_000), k=30)
    times_s: dict[str, list[float]] = {"decode": [], "with prompts": []}
    for _ in range(STEPS):
        while len(scheduler) < SLOTS + WAITING:
            prompt = array("i", preamble + rng.choices(range(50_000), k=rng.randint(40, 200)))
            request = Request(id=0, prompt=prompt, window=4096, max_tokens=rng.randint(64, 320))
            scheduler.submit([Sequence(request)])
        token, began = rng.randrange(50_000), time.perf_counter()
        plan = scheduler.plan()
        running = len(scheduler.pool.running)
        scheduler.commit(plan)
        for sequence in plan.sampling:
            scheduler.advance(sequence, token, stops=False)
        if running == SLOTS:
            took_s = time.perf_counter() - began
            decodes = all(len(run.tokens) == 1 for run in plan.runs)
            times_s["decode" if decodes else "with prompts"].append(took_s)
    for kind, samples in times_s.items():
        cuts = statistics.quantiles(samples, n=100)
        print(f"{kind}: median {cuts[49] * 1e3:.2f} ms, p99 {cuts[98] * 1e3:.2f} of {len(samples)}")


if __name__ == "__main__":
    main()
