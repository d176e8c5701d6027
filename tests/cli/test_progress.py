from concurrent.futures import Future
from types import SimpleNamespace

from slotwise.cli import progress
from slotwise_protocol.messages import Stats
from tests.jobs.bench import Bench


def test_tokens_may_be_counted_before_any_row_has_ended(tmp_path, monkeypatch, capsys):
    """As when every first attempt has failed, and is being retried."""
    work = Future()
    monkeypatch.setattr(progress, "wait", lambda *_: work.set_result(None))
    monkeypatch.setattr(progress, "_FIRST_LINE_S", 0)
    info = SimpleNamespace(window=64, pool=64, slots=1)
    model = SimpleNamespace(info=info, replicas=1, stats=Stats())
    with Bench(tmp_path).given([{"prompt": "hi"}]).open() as job:
        job.tally.completion_tokens = 5
        progress.Report(job, 1, None).follow(work, model)
    state = capsys.readouterr().err.splitlines()[-1]
    assert state.startswith("0/1 rows") and "left" not in state
