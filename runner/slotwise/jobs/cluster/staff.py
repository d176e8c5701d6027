"""Keeps a runner on each GPU, or each CPU node, of a cluster whose nodes come and go."""

import logging
import math
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import anyio
import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from slotwise.jobs.cluster.agent import Agent
from slotwise.jobs.cluster.remote import Lost, RemoteRunner, answer_of
from slotwise.models.shards import shard_paths
from slotwise.supervisor.crew import Crew
from slotwise.supervisor.replica import Place
from slotwise_protocol.errors import ErrorCode, SlotwiseError

log = logging.getLogger(__name__)

# How long a job waits with no runner, for a node to join or for Ray to find room.
PATIENCE_S = 120
# Under the minute after which Ray ends a driver that has no head.
_HEAD_S = 45
_LOOK_EVERY_S = 1.0
# A post is given up when this many of its actors in a row have each been lost this soon.
_MAX_LOSSES, _STEADY_S = 4, 600
# With --replicas, a busy post makes way for another after this long.
_PLACE_S = 30
_FETCH_S, _FETCH_BYTES_PER_S = 600, 2e6


class Post(NamedTuple):
    """A GPU or a CPU node."""

    node_id: str
    name: str
    cpus: int
    on_gpu: bool


def posts_of(nodes: list[dict[str, Any]], use_gpus: bool) -> list[Post]:
    """Beside GPUs, CPU nodes are left out: the job would end waiting for their rows."""
    on_gpus, on_cpus = [], []
    for node in (node for node in nodes if node["Alive"]):
        cpus, gpus = (int(node["Resources"].get(kind, 0)) for kind in ("CPU", "GPU"))
        name = f"node {node['NodeManagerHostname']} ({node['NodeID'][:8]})"
        for index in range(gpus * use_gpus):
            on_gpus.append(Post(node["NodeID"], f"{name}, GPU {index}", cpus // gpus or 1, True))
        if cpus:
            on_cpus.append(Post(node["NodeID"], name, cpus, False))
    return on_gpus or on_cpus


async def staff_cluster(
    model: str, crew: Crew, path: Path, agent: type[Agent] = Agent
) -> SlotwiseError:
    """Each node resolves `model` for itself, and must come to a copy of `path`."""
    typed = Path(model).expanduser()
    name = str(typed.absolute()) if typed.exists() else model
    size_bytes = sum(shard.stat().st_size for shard in shard_paths(path))
    return await _Staff(crew, agent, name, _FETCH_S + size_bytes / _FETCH_BYTES_PER_S).run()


class _Unfit(Exception):
    """A node lacks what the job needs."""


class _Staff:
    def __init__(self, crew: Crew, agent: type[Agent], model: str, fetch_s: float) -> None:
        self._crew = crew
        self._agent: Any = ray.remote(agent)
        self._model = model, crew.settings.fingerprint
        self._fetch_s = fetch_s
        # A post is taken when its actor is asked for, and manned when Ray has found room for it.
        self._taken: set[Post] = set()
        self._manned: set[Post] = set()
        self._given_up: dict[Post, str] = {}
        self._tries: Counter[Post] = Counter()
        self._losses: Counter[Post] = Counter()
        self._failure: SlotwiseError | None = None

    async def run(self) -> SlotwiseError:
        self._crew.several = True
        unmanned_s = 0.0
        async with anyio.create_task_group() as self._tasks:
            at_start = posts = await self._posts()
            if not posts:
                self._fail(_stop("no node of the cluster has a CPU or a GPU to give"))
            while not self._failure:
                vacant = [p for p in posts if p not in self._taken and p not in self._given_up]
                most = self._crew.settings.replicas or len(posts) + len(self._taken)
                for post in sorted(vacant, key=self._tries.__getitem__)[: most - len(self._taken)]:
                    self._tries[post] += 1
                    self._taken.add(post)
                    self._tasks.start_soon(self._hold, post, post in at_start)
                await anyio.sleep(_LOOK_EVERY_S)
                posts = await self._posts()
                unmanned_s = 0.0 if self._manned else unmanned_s + _LOOK_EVERY_S
                if unmanned_s == 10 * _LOOK_EVERY_S:
                    log.warning("There is no runner. Waiting for a node with free CPUs or GPUs")
                if unmanned_s > PATIENCE_S:
                    self._fail(_stop(f"no node had free CPUs or GPUs for {PATIENCE_S} s"))
                if posts and not self._taken and all(post in self._given_up for post in posts):
                    self._fail(_stop(f"no runner is left; {self._given_up[posts[-1]]}"))
        assert self._failure
        return self._failure

    async def _posts(self) -> list[Post]:
        nodes = await _of_head(ray.nodes, _HEAD_S)
        if nodes is None:
            self._fail(_stop(f"the cluster's head has not answered for {_HEAD_S} s"))
        return posts_of(nodes or [], use_gpus=self._crew.settings.gpu_layers != 0)

    async def _hold(self, post: Post, needs_model: bool) -> None:
        """A node that joins a running job cannot stop it, whatever is wrong with the node."""
        agent = self._agent.options(
            num_cpus=0 if post.on_gpu else post.cpus,
            num_gpus=int(post.on_gpu),
            scheduling_strategy=NodeAffinitySchedulingStrategy(post.node_id, soft=False),
        ).remote(post.cpus)
        began_s = anyio.current_time()
        try:
            if await self._is_placed(post, agent):
                await self._keep(post, agent)
        except Lost as error:
            steady = anyio.current_time() - began_s > _STEADY_S
            self._losses[post] = 1 if steady else self._losses[post] + 1
            log.warning("%s is lost, and its rows go to other runners: %s", post.name, error)
            if self._losses[post] == _MAX_LOSSES:
                self._give_up(post, f"it was lost {_MAX_LOSSES} times: {error}")
        except _Unfit as error:
            if needs_model:
                self._fail(_stop(f"{post.name}: {error}"))
            else:
                self._give_up(post, str(error))
        finally:
            self._manned.discard(post)
            with anyio.CancelScope(shield=True):
                await _of_head(partial(ray.kill, agent), _LOOK_EVERY_S)
            self._taken.remove(post)

    async def _is_placed(self, post: Post, agent: Any) -> bool:
        with anyio.move_on_after(_PLACE_S if self._crew.settings.replicas else math.inf):
            try:
                theirs, ours = await answer_of(agent.version.remote()), version("slotwise")
            except Lost as error:
                if "No module named" not in error.details:
                    raise
                raise _Unfit("slotwise is not installed in the Python that Ray runs") from None
            if theirs != ours:
                raise _Unfit(f"it has slotwise {theirs}, and the driver has {ours}")
            self._manned.add(post)
        return post in self._manned

    async def _keep(self, post: Post, agent: Any) -> None:
        def announce() -> None:
            log.info("%s is ready", post.name)
            self._crew.loaded.set()

        with anyio.move_on_after(self._fetch_s) as fetching:
            if problem := await answer_of(agent.fetch.remote(*self._model)):
                raise _Unfit(f"it lacks the model: {problem.message}")
        if fetching.cancelled_caught:
            raise _Unfit(f"it did not get the model within {self._fetch_s:,.0f} s")
        error = await self._crew.keep(Place(post.name, partial(RemoteRunner, agent)), announce)
        if isinstance(error, Lost):
            raise error
        self._give_up(post, error.message)

    def _give_up(self, post: Post, cause: str) -> None:
        log.warning("%s is not used: %s", post.name, cause)
        self._given_up[post] = f"{post.name}: {cause}"

    def _fail(self, error: SlotwiseError) -> None:
        self._failure = self._failure or error
        self._tasks.cancel_scope.cancel()


async def _of_head(call: Callable[[], Any], timeout_s: float) -> Any:
    """None if there is no answer. Ray's calls block for as long as its head is away."""
    with anyio.move_on_after(timeout_s), suppress(RayError):
        return await anyio.to_thread.run_sync(call, abandon_on_cancel=True)
    return None


def _stop(cause: str) -> SlotwiseError:
    """With the one code that is never taken for a row's own failure."""
    return SlotwiseError(ErrorCode.UNAVAILABLE, f"--ray: {cause}")
