"""Keeps a runner on each GPU, or each CPU node, of a cluster whose nodes come and go."""

import logging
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
from slotwise.jobs.fingerprint import fingerprint
from slotwise.supervisor.crew import Crew
from slotwise.supervisor.replica import Place
from slotwise_protocol.errors import ErrorCode, SlotwiseError

log = logging.getLogger(__name__)

# How long a job waits with no runner, for a node to join or for Ray to find room.
PATIENCE_S = 120
# Under the minute after which Ray ends a driver that has no head.
_HEAD_S = 45
_LOOK_EVERY_S = 1.0
# A post whose actors die this often before they have the model is given up.
_MAX_FALSE_STARTS = 3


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
    return await _Staff(crew, agent, name, await anyio.to_thread.run_sync(fingerprint, path)).run()


class _Staff:
    def __init__(self, crew: Crew, agent: type[Agent], model: str, fingerprint: str) -> None:
        self._crew = crew
        self._agent: Any = ray.remote(agent)
        self._model = model, fingerprint
        # A post is taken when its actor is asked for, and manned when Ray has found room for it.
        self._taken: set[Post] = set()
        self._manned: set[Post] = set()
        self._given_up: dict[Post, SlotwiseError] = {}
        self._false_starts: Counter[Post] = Counter()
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
                for post in vacant[: most - len(self._taken)]:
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
        try:
            if error := await self._prepare(post, agent):
                if needs_model and not isinstance(error, Lost):
                    self._fail(_stop(f"{post.name}: {error}"))
                    return
            else:
                self._false_starts[post] = 0
                error = await self._keep(post, agent)
            self._false_starts[post] += 1
            if isinstance(error, Lost) and self._false_starts[post] <= _MAX_FALSE_STARTS:
                log.warning("%s is lost, and its rows go to other runners: %s", post.name, error)
            else:
                log.warning("%s is not used: %s", post.name, error)
                self._given_up[post] = SlotwiseError(error.code, f"{post.name}: {error}")
        finally:
            self._manned.discard(post)
            with anyio.CancelScope(shield=True):
                await _of_head(partial(ray.kill, agent), _LOOK_EVERY_S)
            self._taken.remove(post)

    async def _prepare(self, post: Post, agent: Any) -> SlotwiseError | None:
        ours = version("slotwise")
        try:
            theirs = await answer_of(agent.version.remote())
            self._manned.add(post)
            if theirs != ours:
                return _cannot(f"it has slotwise {theirs}, and the driver has {ours}")
            problem = await answer_of(agent.fetch.remote(*self._model))
        except Lost as error:
            if "No module named" in error.details:
                return _cannot("slotwise is not installed in the Python that Ray runs there")
            return error
        return _cannot(f"it lacks the model: {problem.message}") if problem else None

    async def _keep(self, post: Post, agent: Any) -> SlotwiseError:
        def announce() -> None:
            log.info("%s is ready", post.name)
            self._crew.loaded.set()

        return await self._crew.keep(Place(post.name, partial(RemoteRunner, agent)), announce)

    def _fail(self, error: SlotwiseError) -> None:
        self._failure = self._failure or error
        self._tasks.cancel_scope.cancel()


async def _of_head(call: Callable[[], Any], timeout_s: float) -> Any:
    """None if there is no answer. Ray's calls block for as long as its head is away."""
    with anyio.move_on_after(timeout_s), suppress(RayError):
        return await anyio.to_thread.run_sync(call, abandon_on_cancel=True)
    return None


def _cannot(cause: str) -> SlotwiseError:
    return SlotwiseError(ErrorCode.LOAD_FAILED, cause)


def _stop(cause: str) -> SlotwiseError:
    """With the one code that is never taken for a row's own failure."""
    return SlotwiseError(ErrorCode.UNAVAILABLE, f"--ray: {cause}")
