"""The engine's backend on libllama. It makes and tries the pool that a model's plan describes."""

from array import array
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from slotwise.engine.backend import Tokenizer
from slotwise.engine.core.limits import Forks, Limits
from slotwise.engine.core.step import DecodeError, Operation, Run
from slotwise.engine.sampling import HostStep, Sampler
from slotwise.llama.context import Context
from slotwise.llama.embedder import Embedder
from slotwise.llama.model import LlamaModel
from slotwise.llama.prices import first_costs
from slotwise.llama.proof import prove
from slotwise.llama.tokenizer import LlamaTokenizer
from slotwise.settings import Settings
from slotwise_protocol.errors import ErrorCode, SlotwiseError
from slotwise_protocol.messages import DeviceMemory, Ready

# Without per-sequence attention, every step attends over the idle cache too.
_DENSE_CACHE_CELLS = 4096


class LlamaBackend:
    def __init__(self, model: LlamaModel, settings: Settings) -> None:
        self._model, plan = model, model.plan
        tokenizer = LlamaTokenizer(model.pointer)
        self.tokenizer: Tokenizer = tokenizer
        self.sampler = Sampler(tokenizer.size, sorted(tokenizer.end_tokens), tokenizer.suppressed)
        self.embedder = Embedder(model, plan.sizes, settings.ctx)
        self.embedding_limits = self.embedder.limits
        try:
            token_s, forks = self._open(settings)
        except DecodeError as error:
            raise SlotwiseError(ErrorCode.LOAD_FAILED, f"the model does not run: {error}") from None
        cells, slots, batch_tokens, _ = self.context.sizes
        self.limits = Limits(
            cells=cells,
            slots=slots,
            batch_tokens=batch_tokens,
            costs=first_costs(model, settings.kv_type, token_s),
            batch_outputs=self.context.batch_outputs,
            forks=forks,
            spare_slots=plan.spare_slots,
            cache_cells=cells if self.context.attends_per_sequence else _DENSE_CACHE_CELLS,
            queue_sequences=settings.max_queue,
        )
        deepest = max(plan.window, self.embedding_limits.window)
        devices = self.allocated()
        self.ready = Ready(
            architecture=model.architecture,
            vocabulary=tokenizer.size,
            bos_token=tokenizer.bos_token,
            eos_token=tokenizer.eos_token,
            chat_template=model.chat_template,
            window=plan.window,
            embedding_window=self.embedding_limits.window,
            threads=plan.threads,
            gpu_layers=plan.gpu_layers,
            weights_bytes=model.weights_bytes,
            gpu_bytes=sum(gpu.used_bytes for gpu in devices[:-1]),
            pool=plan.cells,
            slots=plan.slots,
            pool_bytes=sum(device.pool_bytes for device in devices),
            compute_bytes=sum(device.compute_bytes for device in devices),
            # A bound from above: a full batch, deep in the window, at one token a pass.
            slowest_step_s=batch_tokens * (token_s + deepest * self.limits.costs.prices.tile_pairs),
            batch_tokens=plan.batch_tokens,
            cpu_expert_layers=len(plan.cpu_experts),
            mapped_bytes=model.mapped_bytes,
            devices=devices,
            shrunk=plan.shrunk,
            warnings=model.warnings,
            reserved_bytes=devices[-1].pool_bytes + devices[-1].compute_bytes,
            kernels=str(plan.kernels),
            reranks=model.reranks,
        )

    @classmethod
    def load(cls, path: Path, settings: Settings) -> "LlamaBackend":
        return cls(LlamaModel(path, settings), settings)

    def launch(self, operations: Sequence[Operation], runs: Sequence[Run]) -> HostStep:
        logits = self.context.execute(operations, runs)
        return HostStep(logits, self.sampler, self.context.decode_s if runs else 0.0)

    def embed(self, runs: Sequence[Run]) -> list[bytes]:
        return self.embedder.embed(runs)

    def allocated(self) -> list[DeviceMemory]:
        """What libllama really allocated, in the form of the plan."""
        pool, compute = self.context.pool_buffers, self.context.compute_buffers
        if not self._model.generates_text:
            pool, compute = Counter(), pool + compute
        return [
            replace(
                device,
                weights_bytes=self._model.buffers[device.name],
                pool_bytes=pool[device.name],
                compute_bytes=compute[device.name],
            )
            for device in self._model.plan.devices
        ]

    def _open(self, settings: Settings) -> tuple[float, Forks]:
        """Returns one token's time. The first pass pages weights in, so the second is timed."""
        model, plan = self._model, self._model.plan
        first, second = (Run(0, position, array("i", [0]), outputs=1) for position in (0, 1))
        if not model.generates_text:
            self.embed([first])
            self.embed([first])
            assert self.embedder.context
            self.context = self.embedder.context
            return self.context.decode_s, "never"
        self.context = context = Context(model, plan.sizes, settings.kv_type)
        context.execute((), [first])
        context.execute((), [second])
        token_s, rewinds = context.decode_s, context.trim(0, 1)
        context.clear()
        if plan.gpus:
            prove(context, all_on_gpu=not plan.devices[-1].layers)
        if not model.plain_attention:
            return token_s, "at its end"
        # Memory that calls itself attention and yet refuses to rewind is of no kind that we know.
        return token_s, "anywhere" if rewinds else "never"
