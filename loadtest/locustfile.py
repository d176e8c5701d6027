"""Four kinds of user, for any OpenAI-compatible server. Run it from the repository's root:

locust -f loadtest/locustfile.py --host http://127.0.0.1:11434 --headless -u 50 -r 50 -t 60
"""

import logging
import math
import threading
import time
from contextlib import suppress
from io import FileIO
from random import Random
from typing import ClassVar

import msgspec
from locust import User, events, task
from locust.argument_parser import LocustArgumentParser
from locust.env import Environment
from locust.exception import StopUser

from loadtest.client import DEADLINE_S, ENDLESS, Endpoint, LoadClient, Outcome, Patience
from loadtest.command import NETWORK_ERRORS, positive
from loadtest.prompts import Kind, LoadRequest
from loadtest.users import WEIGHTS, UserMix, add_options

_NUMBERS_PER_WORKER = 10**7
# Keeps a dead server from being asked in a tight loop.
_PAUSE_AFTER_LOSS_S = 1.0


class LocustTest:
    """What the users of one test share."""

    current: ClassVar["LocustTest | None"] = None

    def __init__(self, environment: Environment) -> None:
        options = environment.parsed_options
        assert options and environment.runner
        endpoint = Endpoint(environment.host or "", options.api_key)
        model = options.model or endpoint.json("/v1/models")["data"][0]["id"]
        self.workload = UserMix.of(options)
        self.recent_first_token_s = 0.1
        self._environment = environment
        self._client = LoadClient(endpoint, model, options.exact_length, options.deadline)
        self._log = FileIO(options.outcomes, "w") if options.outcomes else None
        self._gate = threading.Barrier(options.num_users or 1) if options.at_once else None
        self._most = self._gate.parties if self._gate else options.requests or math.inf
        self._first_number = getattr(environment.runner, "worker_index", 0) * _NUMBERS_PER_WORKER
        self._opened = self._ended = 0
        # By default, locust drops the requests that are in flight when the time is up.
        environment.stop_timeout = max(environment.stop_timeout, options.deadline + 5)

    def next_request(self, kind: Kind) -> LoadRequest:
        if self._opened >= self._most:
            raise StopUser
        self._opened += 1
        return self.workload.request(kind, self._first_number + self._opened)

    def ask(self, request: LoadRequest, patience: Patience) -> Outcome:
        self._write(Outcome(request.number, request.kind, time.monotonic()))
        outcome = self._client.ask(request, patience, self._hold)
        self._record(outcome)
        self._ended += 1
        if self._ended == self._most:
            finish(self._environment)
        return outcome

    def _hold(self) -> None:
        if self._gate:
            with suppress(threading.BrokenBarrierError):
                self._gate.wait(self._client.deadline_s)

    def _write(self, outcome: Outcome) -> None:
        if self._log:
            self._log.write(msgspec.json.encode(outcome) + b"\n")

    def _record(self, outcome: Outcome) -> None:
        self._write(outcome)
        self._environment.events.request.fire(  # type: ignore[no-untyped-call]
            request_type=outcome.verdict,
            name=outcome.kind,
            response_time=1000 * (time.monotonic() - (outcome.sent_at or outcome.opened_at)),
            response_length=outcome.output_tokens,
            exception=outcome.reason if outcome.verdict == "lost" else None,
        )
        if (first_token_s := outcome.first_token_s) is not None:
            # Not as an event, which would count the request twice.
            row = self._environment.stats.get(outcome.kind, "first token")
            row.log(round(1000 * first_token_s), 0)
            if outcome.kind != "shared":
                self.recent_first_token_s = first_token_s


class ChatUser(User):
    abstract = True
    kind: ClassVar[Kind]
    _pause_s = 0.0

    def wait_time(self) -> float:
        return self._pause_s

    def patience(self, request: LoadRequest, load: LocustTest) -> Patience:
        return ENDLESS

    @task
    def chat(self) -> None:
        if not (load := LocustTest.current):
            raise StopUser
        request = load.next_request(self.kind)
        outcome = load.ask(request, self.patience(request, load))
        self._pause_s = _PAUSE_AFTER_LOSS_S if outcome.verdict == "lost" else outcome.retry_after_s


class StreamingUser(ChatUser):
    kind = "streaming"
    weight = WEIGHTS["streaming"]


class PlainUser(ChatUser):
    kind = "plain"
    weight = WEIGHTS["plain"]


class SharedPrefixUser(ChatUser):
    kind = "shared"
    weight = WEIGHTS["shared"]


class ImpatientUser(ChatUser):
    kind = "impatient"
    weight = WEIGHTS["impatient"]

    def patience(self, request: LoadRequest, load: LocustTest) -> Patience:
        """No client can see its prefill begin, so it aims by how long others have just waited."""
        rng = Random(f"leave {load.workload.seed}:{request.number}")
        queued = Patience(rng.uniform(0, 0.5) * load.recent_first_token_s, pieces=1)
        in_prefill = Patience(rng.uniform(0.8, 1) * load.recent_first_token_s, pieces=1)
        mid_stream = Patience(pieces=rng.randint(1, max(1, request.max_tokens // 2)))
        return rng.choice((queued, in_prefill, mid_stream))


def finish(environment: Environment) -> None:
    assert environment.runner
    # Later and in a greenlet of its own, since stopping waits for every user, the caller too.
    stop = environment.runner.stop if environment.web_ui else environment.runner.quit
    threading.Timer(0.1, stop).start()


def add_locust_options(parser: LocustArgumentParser) -> None:
    add_options(parser)
    add = parser.add_argument
    add("--model", help="by default, the first that /v1/models lists")
    add("--api-key", env_var="LOCUST_API_KEY", is_secret=True, help="the bearer token")
    add("--exact-length", action="store_true", help="the server honours ignore_eos")
    add("--deadline", type=positive(float), default=DEADLINE_S, help="seconds until a loss")
    add("--requests", type=positive(int), help="stop after this many")
    add("--at-once", action="store_true", help="all users connect, then each sends one request")
    add("--outcomes", include_in_web_ui=False, help="write how each request ended to this file")


def start(environment: Environment, **_: object) -> None:
    try:
        LocustTest.current = LocustTest(environment)
    except (*NETWORK_ERRORS, ValueError, LookupError, TypeError) as error:
        logging.error("cannot start: %r. Check --host, --api-key and --model", error)
        LocustTest.current, environment.process_exit_code = None, 2
        finish(environment)


events.init_command_line_parser.add_listener(add_locust_options)  # type: ignore[no-untyped-call]
events.test_start.add_listener(start)  # type: ignore[no-untyped-call]
