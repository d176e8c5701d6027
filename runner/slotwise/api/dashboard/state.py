"""What the page shows. It is all in memory, and reading it never counts as using a model.

Model names are the only free text in it. An error's message can quote a prompt or a path, and a
batch's metadata is whatever its client sent.
"""

import time
from collections import Counter

from slotwise.api.batches.dispatcher import BatchState, BatchStates
from slotwise.api.batches.records import Batch
from slotwise.api.dashboard.throughput import Throughput
from slotwise.api.dashboard.waits import Reason, longest_wait_s, running_at, waits_at, waits_of
from slotwise.api.service import Service
from slotwise.api.status import CRASH_LOOP, model_state, replica_state
from slotwise.supervisor.manager import ResidentModel
from slotwise.supervisor.replica import Replica
from slotwise.supervisor.supervisor import RequestStream
from slotwise_protocol.errors import SlotwiseError
from slotwise_protocol.messages import Ready

Json = dict[str, object]

_MAX_BATCHES = 8
# How long a refusal for want of room stays on the page.
_REFUSING_S = 10.0


def snapshot(service: Service, throughput: Throughput, states: BatchStates) -> Json:
    manager = service.manager
    return {
        "draining": service.draining,
        "refusing": time.monotonic() - service.metrics.refused_at < _REFUSING_S,
        "models": [_model(resident, service, throughput) for resident in manager.residents],
        "failures": [
            {"name": name, "cause": _cause(why)} for name, why in manager.failures.items()
        ],
        "batches": [_batch(*entry, service.draining) for entry in states.listed(_MAX_BATCHES)],
        "unlisted_batches": max(0, len(states.unfinished) - _MAX_BATCHES),
    }


def _model(resident: ResidentModel, service: Service, throughput: Throughput) -> Json:
    name, supervisor = resident.model.name, resident.supervisor
    stats, backlog = supervisor.stats, supervisor.backlog
    waits = {replica: waits_at(replica) for replica in supervisor.replicas}
    all_waits = waits_of(resident, service.manager, list(waits.values()))
    state = "failing" if supervisor.crashes_in_a_row >= CRASH_LOOP else model_state(supervisor)
    return {
        "name": name,
        "kind": _kind(supervisor.info),
        "state": "unloading" if resident.leaving else state,
        "queue": {"used": backlog.choices, "limit": service.config.settings.max_queue},
        "running": sum(map(running_at, supervisor.replicas)),
        "waits": dict(all_waits.most_common()),
        "longest_wait_s": longest_wait_s(resident) if all_waits else None,
        "tokens_per_s": throughput.tokens_per_s(resident),
        "first_token": service.metrics.recent_first[name].summary(),
        "whole_request": service.metrics.recent_whole[name].summary(),
        "restarts": supervisor.restarts,
        "preemptions": stats.preemptions,
        "replicas": [_replica(replica, waits[replica], throughput) for replica in waits],
    }


def _kind(info: Ready | None) -> str:
    if info and not info.pool:
        return "reranker" if info.reranks else "embedder"
    return "text"


def _replica(replica: Replica, waits: Counter[Reason], throughput: Throughput) -> Json:
    stats = replica.stats
    # A runner that is down has no pool, not an empty one.
    info = replica.info if replica.state == "ready" else None
    pool, slots = (info.pool, info.slots) if info else (0, 0)
    # An input to embed takes no slot.
    running = min(running_at(replica, RequestStream), slots)
    cached = min(stats.cached_slots, slots - running)
    state = replica_state(replica)
    return {
        "state": "trial" if replica.on_trial and state == "ready" else state,
        "restarts": replica.restarts,
        "last_exit": replica.last_error and _cause(replica.last_error),
        "stuck_s": throughput.stuck_s(replica),
        "waits": dict(waits.most_common()),
        "pool": pool,
        "cells": {
            "shared": stats.shared_cells,
            "running": stats.running_cells - stats.shared_cells,
            "cached": stats.cached_cells,
            "free": pool - stats.running_cells - stats.cached_cells,
        },
        "slots": {"running": running, "cached": cached, "free": slots - running - cached},
    }


def _batch(batch: Batch, seen: BatchState, draining: bool) -> Json:
    state = batch.status
    if state == "in_progress":
        state = "stopped" if draining and seen != "elsewhere" else seen
    return {"id": batch.id, "state": state, "rows": batch.request_counts}


def _cause(error: SlotwiseError) -> str:
    return error.exit.summary or error.code.replace("_", " ")
