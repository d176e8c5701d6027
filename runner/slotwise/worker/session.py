"""The runner once its model is loaded: the two threads, and what goes in and out of them."""

from pathlib import Path

from msgspec.structs import replace

from slotwise.llama.embedder import Embedder
from slotwise.llama.loading import load
from slotwise.llama.model import Model
from slotwise.llama.tokenizer import Tokenizer
from slotwise.placement import host
from slotwise.settings import Settings
from slotwise.worker.embeddings import Embeddings
from slotwise.worker.engine import Engine
from slotwise.worker.generator import Generator
from slotwise.worker.intake import Intake
from slotwise.worker.outbox import Outbox, Send
from slotwise.worker.prompts import Prompts
from slotwise_protocol.messages import Ready, Stats


class Session:
    def __init__(self, path: Path, settings: Settings, send: Send) -> None:
        model = Model(path, settings)
        tokenizer = Tokenizer(model.pointer)
        threads = settings.threads or host.usable_cores()
        embedder = Embedder(model, threads, settings.ctx)
        outbox = Outbox(send)
        self.ready = Ready(
            architecture=model.architecture,
            vocabulary=tokenizer.size,
            bos_token=tokenizer.bos_token,
            eos_token=tokenizer.eos_token,
            chat_template=model.chat_template,
            window=embedder.window,
            embedding_window=embedder.window,
            threads=threads,
            gpu_layers=model.gpu_layers,
            weights_bytes=model.weights_bytes,
            gpu_bytes=model.gpu_bytes,
            warnings=model.warnings,
        )
        generator = None
        if model.generates_text:
            loaded = load(model, settings)
            context = loaded.context
            generator = Generator(context, loaded.limits, tokenizer, outbox)
            self.ready = replace(
                self.ready,
                window=loaded.window,
                pool=context.sizes.cells,
                slots=loaded.limits.slots - loaded.limits.spare_slots,
                pool_bytes=context.cells_bytes + context.state_bytes,
                compute_bytes=context.compute_bytes,
                gpu_bytes=model.gpu_bytes + context.gpu_bytes,
                slowest_step_s=loaded.slowest_step_s,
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
