"""The runner once its model is loaded: the two threads, and what goes in and out of them."""

from pathlib import Path

from msgspec.structs import replace

from slotwise.engine.embeddings import Embeddings
from slotwise.engine.engine import Engine
from slotwise.engine.generator import Generator
from slotwise.engine.intake import Intake
from slotwise.engine.outbox import Outbox, Send
from slotwise.engine.prompts import Prompts
from slotwise.llama.allocated import allocated
from slotwise.llama.embedder import Embedder
from slotwise.llama.loading import load
from slotwise.llama.model import Model
from slotwise.llama.tokenizer import Tokenizer
from slotwise.settings import Settings
from slotwise_protocol.messages import Ready, Stats


class Session:
    def __init__(self, path: Path, settings: Settings, send: Send) -> None:
        model = Model(path, settings)
        tokenizer = Tokenizer(model.pointer)
        plan = model.plan
        embedder = Embedder(model, plan.threads, settings.ctx)
        outbox = Outbox(send)
        loaded = load(model, settings) if model.generates_text else None
        generator = Generator(loaded.context, loaded.limits, tokenizer, outbox) if loaded else None
        devices = allocated(model, loaded.context if loaded else None)
        self.ready = Ready(
            architecture=model.architecture,
            vocabulary=tokenizer.size,
            bos_token=tokenizer.bos_token,
            eos_token=tokenizer.eos_token,
            chat_template=model.chat_template,
            window=loaded.window if loaded else embedder.window,
            embedding_window=embedder.window,
            threads=plan.threads,
            gpu_layers=plan.gpu_layers,
            weights_bytes=model.weights_bytes,
            gpu_bytes=sum(gpu.used_bytes for gpu in devices[:-1]),
            pool=plan.cells,
            slots=plan.slots,
            pool_bytes=sum(device.pool_bytes for device in devices),
            compute_bytes=sum(device.compute_bytes for device in devices),
            slowest_step_s=loaded.slowest_step_s if loaded else 0.0,
            batch_tokens=plan.batch_tokens,
            cpu_expert_layers=len(plan.cpu_experts),
            mapped_bytes=model.mapped_bytes,
            devices=devices,
            shrunk=plan.shrunk,
            warnings=model.warnings,
            reserved_bytes=devices[-1].pool_bytes + devices[-1].compute_bytes,
            kernels=str(plan.kernels),
        )
        self.engine = Engine(generator, Embeddings(embedder, outbox, settings.max_queue), outbox)
        prompts = Prompts(tokenizer, model.chat_template, self.ready.window)
        self.intake = Intake(tokenizer, prompts, embedder, self.engine, send, settings.max_queue)

    def stats(self) -> Stats:
        stats = self.engine.stats
        return replace(
            stats,
            waiting=stats.waiting + len(self.intake),
            call_s=max(self.engine.stopwatch.elapsed_s, self.intake.stopwatch.elapsed_s),
        )
