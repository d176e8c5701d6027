"""Sends one request on a socket of its own, and judges how it ends.

It uses blocking sockets, which locust makes cooperative, and so runs without locust too.
"""

import math
import time
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from http.client import HTTPConnection, HTTPResponse, IncompleteRead

from loadtest.endpoint import NETWORK_ERRORS, Endpoint
from loadtest.outcomes import Outcome
from loadtest.wholeness import Answer, NotWhole, excerpt
from loadtest.workloads import Job

DEADLINE_S = 600.0
_READ_BYTES = 65_536


@dataclass(frozen=True)
class Patience:
    """The user leaves after waiting so long for the first token, or reading so many pieces."""

    wait_s: float = math.inf
    pieces: float = math.inf


ENDLESS = Patience()


@dataclass(frozen=True)
class Client:
    endpoint: Endpoint
    model: str
    exact: bool
    deadline_s: float = DEADLINE_S

    def ask(
        self, job: Job, patience: Patience = ENDLESS, hold: Callable[[], object] = lambda: None
    ) -> Outcome:
        """`hold` runs between connecting and sending, and also if no connection is made."""
        outcome = Outcome(job.number, job.kind, time.monotonic())
        with closing(self.endpoint.connection(self.deadline_s)) as connection:
            try:
                try:
                    connection.connect()
                finally:
                    hold()
                self.endpoint.send(connection, "/v1/chat/completions", job.body(self.model))
                self._receive(connection, job, patience, outcome)
            except NotWhole as fault:
                outcome.reason = str(fault)
            except TimeoutError:
                outcome.reason = f"no end within {self.deadline_s:g} s"
            except IncompleteRead:
                outcome.reason = "the connection closed in the middle of the body"
            except NETWORK_ERRORS as error:
                outcome.reason = f"{type(error).__name__}: {error}"
        outcome.ended_at = time.monotonic()
        return outcome

    def _receive(
        self, connection: HTTPConnection, job: Job, patience: Patience, outcome: Outcome
    ) -> None:
        outcome.sent_at = time.monotonic()
        deadline, leave_at = outcome.sent_at + self.deadline_s, outcome.sent_at + patience.wait_s
        answer = Answer(job, self.exact)

        def limit_next_read() -> None:
            until = deadline if answer.pieces else min(deadline, leave_at)
            if (left_s := until - time.monotonic()) <= 0:
                raise TimeoutError
            connection.sock.settimeout(left_s)

        # The response holds the socket open too, so leaving must close both.
        with HTTPResponse(connection.sock) as response:
            try:
                limit_next_read()
                response.begin()
                if response.status != 200:
                    outcome.retry_after_s = _retry_after_s(response)
                    outcome.verdict, outcome.reason = "refused", f"HTTP {response.status}"
                    return
                while data := response.read1(_READ_BYTES):
                    answer.feed(data)
                    if answer.pieces and outcome.first_token_at is None:
                        outcome.first_token_at = time.monotonic()
                    if answer.pieces >= patience.pieces:
                        outcome.verdict, outcome.reason = "left", "mid-stream"
                        return
                    limit_next_read()
            except TimeoutError:
                if answer.pieces or deadline <= leave_at:
                    raise
                outcome.verdict, outcome.reason = "left", "before the first token"
                return
            if response.length:
                raise IncompleteRead(b"")
        usage = answer.finish()
        outcome.verdict, outcome.reason = "whole", ""
        outcome.prompt_tokens, outcome.output_tokens = usage.prompt_tokens, usage.completion_tokens


def _retry_after_s(response: HTTPResponse) -> float:
    """Any other failure is a loss: the client cannot know to try again."""
    if response.status not in (429, 503):
        raise NotWhole(f"HTTP {response.status}: {excerpt(response.read1(_READ_BYTES))}")
    header = response.getheader("Retry-After", "").strip()
    if header.isdecimal():
        return float(header)
    with suppress(ValueError):
        return max(0.0, parsedate_to_datetime(header).timestamp() - time.time())
    raise NotWhole(f"HTTP {response.status} without a valid Retry-After")
