"""The rate-limit headers. They are advice: the server itself limits only its queue.

Curator reads them once and then sends at that rate for its whole job, however slow the answers.
Too low a figure leaves the model idle; too high a one builds a queue that outlasts its timeout.
"""

from statistics import fmean

from aiohttp import web

from slotwise.api.service import SERVICE
from slotwise.models.installed import Installed
from slotwise.supervisor.supervisor import Supervisor

TOKENS_PER_MINUTE = 1_000_000_000
CPU_GUESS_PER_MINUTE = 60
GPU_GUESS_PER_MINUTE = 300
# Fewer may be only greetings and probes, which end far sooner than real work.
MIN_ANSWERS = 32
# With fewer requests at once the batches are thin, and the pace is only a lower bound.
FULL_LOAD = 8

_PREFIXES = ("/v1/", "/chat/completions", "/completions", "/responses", "/embeddings", "/models")
_MODEL = web.RequestKey("model", Installed)


async def find_model(request: web.Request, name: str | None) -> Installed:
    """The response then carries this model's limits."""
    request[_MODEL] = model = await request.app[SERVICE].find(name)
    return model


async def add_rate_limits(request: web.Request, response: web.StreamResponse) -> None:
    if not request.path.startswith(_PREFIXES):
        return
    service = request.app[SERVICE]
    model = request.get(_MODEL) or service.config.served
    resident = service.manager.resident(model) if model else None
    limit = requests_per_minute(resident.supervisor) if resident else CPU_GUESS_PER_MINUTE
    response.headers["x-ratelimit-limit-requests"] = str(limit)
    response.headers["x-ratelimit-limit-tokens"] = str(TOKENS_PER_MINUTE)


def requests_per_minute(supervisor: Supervisor) -> int:
    info, backlog = supervisor.info, supervisor.backlog
    guess = GPU_GUESS_PER_MINUTE if info and info.gpu_bytes else CPU_GUESS_PER_MINUTE
    guess *= max(1, len(supervisor.runners))
    if len(backlog.recent_loads) < MIN_ANSWERS:
        return guess
    measured = int(60 * (backlog.answers_per_s or 0))
    # Curator reads 0 as no header.
    return max(measured, 1 if fmean(backlog.recent_loads) >= FULL_LOAD else guess)
