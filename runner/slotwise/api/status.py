"""/health and /metrics."""

import time

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from slotwise.api.guard import GUARD
from slotwise.api.responses import json_response
from slotwise.api.service import SERVICE, Service
from slotwise.supervisor.manager import ResidentModel
from slotwise.supervisor.replica import Replica
from slotwise.supervisor.supervisor import Supervisor

routes = web.RouteTableDef()

# One restart is hidden from clients, so only a crash loop makes the server unhealthy.
CRASH_LOOP = 3
# Several heartbeats. A silent runner is replaced only much later.
UNRESPONSIVE_S = 3.0


@routes.get("/health")
async def health(request: web.Request) -> web.Response:
    service = request.app[SERVICE]
    status = _status(service)
    body: dict[str, object] = {"status": status}
    if request.app[GUARD].authorized(request):
        failed = [
            {"name": name, "state": "failed", "last_error": error.message}
            for name, error in service.manager.failures.items()
        ]
        body["models"] = [*map(_describe, service.manager.residents), *failed]
    return json_response(body, 200 if status == "ok" else 503)


@routes.get("/metrics")
async def metrics(request: web.Request) -> web.Response:
    text = generate_latest(request.app[SERVICE].metrics.registry)
    return web.Response(body=text, headers={"Content-Type": CONTENT_TYPE_LATEST})


def replica_state(replica: Replica) -> str:
    silent = replica.state == "ready" and time.monotonic() - replica.heard_at > UNRESPONSIVE_S
    return "unresponsive" if silent else replica.state


def model_state(supervisor: Supervisor) -> str:
    answers = any(replica_state(replica) == "ready" for replica in supervisor.replicas)
    return "unresponsive" if supervisor.state == "ready" and not answers else supervisor.state


def _status(service: Service) -> str:
    manager, served = service.manager, service.config.served
    if service.draining:
        return "draining"
    if manager.failures or any(
        r.supervisor.crashes_in_a_row >= CRASH_LOOP for r in manager.residents
    ):
        return "failing"
    resident = served and manager.resident(served)
    return "loading" if resident and resident.supervisor.info is None else "ok"


def _describe(resident: ResidentModel) -> dict[str, object]:
    supervisor = resident.supervisor
    return {
        "name": resident.model.name,
        "state": model_state(supervisor),
        "pid": supervisor.pid,
        "kernels": supervisor.info and supervisor.info.kernels,
        "requests": len(supervisor.backlog.calls),
        "restarts": supervisor.restarts,
        "last_error": supervisor.last_error and supervisor.last_error.message,
        "replicas": [
            {
                "state": replica_state(each),
                "pid": supervisor.pid_of(each),
                "requests": len(each.sent),
            }
            for each in supervisor.replicas
        ],
    }
