"""Several models, one runner each: loaded on demand, and unloaded when idle or in the way."""

import logging
import math
import time
from collections.abc import Callable

import anyio
from anyio.abc import TaskGroup

from slotwise.models.header import check_model
from slotwise.models.installed import Installed
from slotwise.placement.host import free_memory_bytes
from slotwise.settings import RunnerSettings, Settings
from slotwise.supervisor.local import ask_plan, provision_locally
from slotwise.supervisor.supervisor import Supervisor
from slotwise_protocol.errors import ErrorCode, SlotwiseError
from slotwise_protocol.messages import Ready

log = logging.getLogger(__name__)

# What a runner needs beside its weights to be worth starting: Python, buffers and a small pool.
RUNNER_BYTES = 1 << 30
_DRY_RUN_S = 60.0


class ResidentModel:
    """A model from the first request for it until its runner has gone."""

    def __init__(
        self,
        model: Installed,
        settings: Settings,
        keep_alive_s: float,
        others_bytes: Callable[["ResidentModel"], int],
    ) -> None:
        self.model = model
        settings = RunnerSettings.of(model.over(settings), fingerprint=model.fingerprint)
        self.supervisor = Supervisor(model.path, settings, self.touch, lambda: others_bytes(self))
        self.keep_alive_s = keep_alive_s
        self.used_at = time.monotonic()
        # The server was started for it, so it is never evicted.
        self.pinned = False
        # It takes no new requests, and goes when those that it has are done.
        self.leaving = False
        self.refusal: SlotwiseError | None = None
        self.checked = anyio.Event()
        self.gone = anyio.Event()
        self._touched = anyio.Event()

    @property
    def busy(self) -> bool:
        return bool(self.supervisor.backlog.calls)

    @property
    def expires_in_s(self) -> float:
        """If no more requests come. It may be infinite."""
        idle_s = 0.0 if self.busy else time.monotonic() - self.used_at
        return 0.0 if self.leaving else self.keep_alive_s - idle_s

    def touch(self) -> None:
        self.used_at = time.monotonic()
        self._touched.set()

    def refuse(self, error: SlotwiseError) -> None:
        self.leaving, self.refusal = True, error
        self.supervisor.stop(error)

    async def expiry(self) -> None:
        while self.busy or self.expires_in_s > 0:
            self._touched = anyio.Event()
            with anyio.move_on_after(math.inf if self.busy else self.expires_in_s):
                await self._touched.wait()


class ModelManager:
    def __init__(self, tasks: TaskGroup, settings: Settings, max_models: int) -> None:
        # In the order in which they were asked for.
        self.residents: list[ResidentModel] = []
        self._failures: dict[str, tuple[float, SlotwiseError]] = {}
        self._tasks = tasks
        self._settings = settings
        self._max_models = max_models
        # One load at a time, in order, so that each sees the memory that the last one left.
        self._loading = anyio.Lock()

    @property
    def failures(self) -> dict[str, SlotwiseError]:
        """The models that could not be kept up, until they load again or would have expired."""
        now = time.monotonic()
        return {name: error for name, (until, error) in self._failures.items() if now < until}

    def resident(self, model: Installed) -> ResidentModel | None:
        staying = (r for r in self.residents if not r.leaving)
        return next((r for r in staying if r.model.key == model.key), None)

    def use(self, model: Installed, keep_alive_s: float, pinned: bool = False) -> Supervisor:
        """The model's supervisor, which takes requests at once. Submit before the next await."""
        resident = self.resident(model)
        if resident and resident.model.fingerprint != model.fingerprint:
            self.unload(resident)  # its file has been replaced since it was loaded
        if resident is None or resident.leaving:
            resident = ResidentModel(model, self._settings, keep_alive_s, self._others_bytes)
            self.residents.append(resident)
            self._tasks.start_soon(self._run_model, resident)
        resident.keep_alive_s, resident.pinned = keep_alive_s, pinned
        resident.touch()
        return resident.supervisor

    def unload(self, resident: ResidentModel) -> None:
        resident.leaving = True
        resident.touch()

    async def _run_model(self, resident: ResidentModel) -> None:
        supervisor = resident.supervisor
        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._check_file, resident)
                tasks.start_soon(self._load_then_expire, resident, tasks)
                await supervisor.stopped.wait()
                tasks.cancel_scope.cancel()
            failure = supervisor.failure or resident.refusal
            # A bad file is its caller's problem, unless the server is there to hold that model.
            if failure and (supervisor.info or resident.pinned):
                until = time.monotonic() + resident.keep_alive_s
                self._failures[resident.model.name] = until, failure
        except Exception:
            # Such as a lack of file descriptors. It ends this model's calls, and not the server.
            log.exception("%s is unloaded after an error", resident.model.name)
            message = "the model was unloaded after an error, which the server's log has"
            supervisor.stop(SlotwiseError(ErrorCode.UNAVAILABLE, message))
        finally:
            supervisor.stop(SlotwiseError(ErrorCode.UNAVAILABLE, "the server is shutting down"))
            self.residents.remove(resident)
            resident.gone.set()

    async def _check_file(self, resident: ResidentModel) -> None:
        """Does not wait its turn to load, so that a bad file is refused at once."""
        try:
            await anyio.to_thread.run_sync(check_model, resident.model.path, abandon_on_cancel=True)
        except SlotwiseError as error:
            resident.refuse(error)
        else:
            resident.checked.set()

    async def _load_then_expire(self, resident: ResidentModel, tasks: TaskGroup) -> None:
        try:
            async with self._loading:
                await resident.checked.wait()
                await self._make_room(resident)
                tasks.start_soon(resident.supervisor.run, provision_locally)
                await resident.supervisor.loaded()
        except SlotwiseError as error:
            resident.refuse(error)
            return
        self._failures.pop(resident.model.name, None)
        resident.touch()
        await resident.expiry()
        resident.leaving = True
        tasks.cancel_scope.cancel()

    async def _make_room(self, newcomer: ResidentModel) -> None:
        """Unloads idle models first. A busy one finishes what it has, so no one waits for ever."""
        if self._next_to_evict(newcomer):
            await self._dry_run(newcomer)
        while oldest := self._next_to_evict(newcomer):
            self.unload(oldest)
            await oldest.gone.wait()

    def _next_to_evict(self, newcomer: ResidentModel) -> ResidentModel | None:
        loaded = {r: info for r in self.residents if (info := r.supervisor.info)}
        twin = any(r.model.key == newcomer.model.key for r in loaded)
        crowded = twin or len(loaded) >= self._max_models
        movable = [r for r in loaded if r.leaving or not r.pinned]
        if crowded and not movable:
            kept = next(iter(loaded)).model.name
            cause = f"--max-models is {self._max_models}, and the server keeps {kept} loaded"
            raise SlotwiseError.refusal("model", cause)
        if movable and (crowded or not _fits(newcomer.model.size_bytes, list(loaded.values()))):
            return min(movable, key=lambda r: (not r.leaving, r.busy, r.used_at))
        return None

    async def _dry_run(self, newcomer: ResidentModel) -> None:
        """Only libllama knows which models it can run, and none is unloaded for one it cannot."""
        try:
            with anyio.move_on_after(_DRY_RUN_S):
                await ask_plan(newcomer.model.path, Settings(gpu_layers=0))
        except SlotwiseError as error:
            if error.code == ErrorCode.BAD_MODEL:
                raise

    def _others_bytes(self, resident: ResidentModel) -> int:
        others = (r.supervisor.info for r in self.residents if r is not resident)
        return sum(_seemingly_free_bytes(info) for info in others if info)


def _seemingly_free_bytes(info: Ready) -> int:
    return info.mapped_bytes + info.reserved_bytes


def _fits(size_bytes: int, loaded: list[Ready]) -> bool:
    """Whether a model of this size would run as well beside these as it would alone."""
    gpus = [gpu for info in loaded for gpu in info.devices[:-1] if not gpu.unified]
    # Mapped weights look like free memory.
    host_bytes = free_memory_bytes() - sum(map(_seemingly_free_bytes, loaded))
    if not any(gpu.layers for gpu in gpus):
        return host_bytes - size_bytes >= RUNNER_BYTES
    # The most that any of them found free on a GPU is what that GPU has to give.
    given = {gpu.name: gpu.free_bytes for gpu in sorted(gpus, key=lambda gpu: gpu.free_bytes)}
    gpu_bytes = sum(given.values()) - sum(gpu.used_bytes for gpu in gpus)
    return min(gpu_bytes - size_bytes, host_bytes) >= RUNNER_BYTES
