"""What a batch job says on standard error."""

import sys
import time
from concurrent.futures import Future, wait
from copy import copy
from datetime import timedelta
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from slotwise.client import Model
from slotwise.jobs.job import Job

_REDRAW_S = 0.5
_FIRST_LINE_S = 5.0
_LINE_EVERY_S = 30.0


class Report:
    def __init__(self, job: Job, output: Path) -> None:
        self._job, self._tally, self._output = job, job.tally, output
        self._done_before = job.tally.done
        self._elapsed_s = 0.0
        self._shown_errors = 0

    def opening(self) -> None:
        survey, tally = self._job.survey, self._tally
        if tally.done == tally.total:
            _say("Nothing to run: every row was finished earlier.")
        elif tally.done:
            _say(f"Resuming: {tally.done:,} of {_rows(tally.total)} finished earlier.")
        if self._tally.failures:
            _say("Rows that failed are not tried again; --overwrite starts the job afresh.")
        elif survey.broken:
            _say(f"{_rows(survey.broken)} cannot be read and will fail; {survey.first_broken}")

    def follow(self, work: Future[None], model: Model) -> None:
        """Shows progress until the work ends, and raises what it raised."""
        info = model.info
        _say(f"Loaded: window {info.window:,}, pool {info.pool:,}, slots {info.slots}.")
        console = Console(stderr=True)
        drawn = console.is_interactive and sys.stderr.isatty()
        columns = BarColumn(bar_width=20), TextColumn("{task.description}")
        bar = Progress(
            *columns, console=console, auto_refresh=False, transient=True, disable=not drawn
        )
        task = bar.add_task("", total=self._tally.total)
        start_s, line_at_s = time.monotonic(), _FIRST_LINE_S
        try:
            bar.start()
            while not work.done():
                wait([work], _REDRAW_S)
                self._elapsed_s = time.monotonic() - start_s
                self._show_errors()
                state = self._state(model.stats.generated_tokens)
                bar.update(task, completed=self._tally.done, description=state, refresh=True)
                if not drawn and self._elapsed_s >= line_at_s:
                    line_at_s = self._elapsed_s + _LINE_EVERY_S
                    _say(state)
            work.result()
        except (KeyboardInterrupt, SystemExit):
            _say("Stopped. The same command (without --overwrite) resumes the job.")
            raise
        finally:
            if drawn:
                bar.stop()
        self._show_errors()

    def summary(self) -> None:
        tally = self._tally
        causes = ", ".join(f"{count:,} {cause}" for cause, count in tally.failures.most_common())
        failures = f"{tally.failures.total():,} failed ({causes})" if causes else "none failed"
        _say(f"{_rows(tally.done)} in {self._output}, {failures}.")
        if self._elapsed_s:
            _say(
                f"{tally.prompt_tokens:,} prompt tokens and {tally.completion_tokens:,} generated "
                f"in {self._elapsed_s:,.1f} s: {tally.completion_tokens / self._elapsed_s:,.0f} "
                f"tokens/s. Seed {self._job.recipe.options.seed}."
            )

    def _show_errors(self) -> None:
        for error in self._tally.first_errors[self._shown_errors :]:
            self._shown_errors += 1
            _say(error)

    def _state(self, generated_tokens: int) -> str:
        tally = copy(self._tally)  # the event loop's thread goes on counting
        parts = [f"{tally.done:,}/{tally.total:,} rows"]
        if failed := tally.failures.copy().total():
            parts.append(f"{failed:,} failed")
        # The runner's count includes the rows in flight, but it lags by up to a second.
        tokens = max(generated_tokens, tally.completion_tokens)
        parts.append(f"{tokens / self._elapsed_s:,.0f} tokens/s")
        if tally.completion_tokens:
            # Rows end in waves, so those in flight count by the tokens that they have.
            rows = (tally.done - self._done_before) * tokens / tally.completion_tokens
            left_s = self._elapsed_s * max(0, (tally.total - self._done_before) / rows - 1)
            parts.append(f"{timedelta(seconds=round(left_s))} left")
        return ", ".join(parts)


def _rows(count: int) -> str:
    return f"{count:,} row{'s' * (count != 1)}"


def _say(line: str) -> None:
    print(line, file=sys.stderr)
