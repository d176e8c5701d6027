from dataclasses import replace

import pytest

from loadtest.figures import Aftermath, Spread, Traffic, Vitals
from loadtest.generator import Plan
from loadtest.monitor import Sample
from loadtest.outcomes import Outcome, OutcomeLog, read_outcomes
from loadtest.report import Report
from loadtest.workloads import Workload


def whole(number, opened_at, ended_at):
    return Outcome(number, "plain", opened_at, "whole", "", opened_at, ended_at=ended_at)


SAMPLES = [Sample(at, 0.001 * at, True, at % 7, (50 + at) * 10**6) for at in range(121)]
IDLE = Aftermath(3, 0, 0, 0, True, 0, 0, 0)
SOUND = Report(
    model="tiny",
    pool=1000,
    pool_multiple=4,
    plan=Plan(Workload(), users=2, deadline_s=10),
    completed=True,
    traffic=Traffic.of([whole(1, 1, 3), whole(2, 2, 4)]),
    vitals=Vitals.of(SAMPLES[0], SAMPLES, began=0, ended=100),
    chaos_s=30,
    kills=2,
    freezes=1,
    aftermath=IDLE,
)


def test_figures():
    assert Spread.of([None, *range(200, 0, -1)]) == Spread(200, 100.5, 198, 200)
    vitals = SOUND.vitals
    assert vitals.rss_mb == {"rest": 50, "early": 65, "late": 145, "peak": 170, "after": 170}
    assert (vitals.health_slow, vitals.most_requests) == (20, 6)
    assert (SOUND.traffic.most_open, SOUND.traffic.took_s) == (2, 3)
    assert SOUND.text().endswith("\nPASSED")


@pytest.mark.parametrize(
    ("change", "failure"),
    [
        ({"aftermath": replace(IDLE, restarts=2)}, "2 restarts for 3 kills and freezes"),
        ({"aftermath": replace(IDLE, queue_requests=1)}, "the server did not return to idle"),
        ({"aftermath": replace(IDLE, running_cells=1)}, "the server did not return to idle"),
        ({"aftermath": None}, "the server died or stopped answering"),
        ({"kills": 0}, "the load ended before the first kill"),
        ({"completed": False}, "the load generator did not run to its end"),
        (
            {"traffic": Traffic.of([whole(1, 1, 2), whole(2, 3, 4)])},
            "only 1 requests were open at once",
        ),
    ],
)
def test_what_fails_a_run(change, failure):
    report = replace(SOUND, **change)
    assert list(report.failures()) == [failure]
    assert report.text().endswith(f"FAILED        {failure}")


def test_a_request_that_opened_and_never_ended_is_lost(tmp_path):
    log = OutcomeLog(tmp_path / "log")
    for outcome in (Outcome(1, "plain", 1), Outcome(2, "plain", 1), whole(1, 1, 2)):
        log.write(outcome)
    assert [outcome.verdict for outcome in read_outcomes(tmp_path / "log")] == ["whole", "lost"]
