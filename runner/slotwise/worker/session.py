"""The runner once its model is loaded: the two threads, and what goes in and out of them."""

from pathlib import Path

from msgspec.structs import replace

from slotwise.llama.loading import load
from slotwise.llama.model import Model
from slotwise.llama.tokenizer import Tokenizer
from slotwise.settings import Settings
from slotwise.worker.engine import Engine
from slotwise.worker.intake import Intake
from slotwise.worker.prompts import Prompts
from slotwise.worker.wire import Wire
from slotwise_protocol.messages import Ready, Stats


class Session:
    def __init__(self, path: Path, settings: Settings, wire: Wire) -> None:
        model = Model(path, settings)
        loaded = load(model, settings)
        context = loaded.context
        tokenizer = Tokenizer(model.pointer)
        prompts = Prompts(tokenizer, model.chat_template, loaded.window)
        self.engine = Engine(context, loaded.limits, tokenizer, wire.send)
        self.intake = Intake(tokenizer, prompts, self.engine, wire.send, settings.max_queue)
        self.ready = Ready(
            architecture=model.architecture,
            vocabulary=tokenizer.size,
            bos_token=tokenizer.bos_token,
            eos_token=tokenizer.eos_token,
            chat_template=model.chat_template,
            window=loaded.window,
            pool=context.sizes.cells,
            slots=context.sizes.slots,
            threads=context.sizes.threads,
            gpu_layers=model.gpu_layers,
            shares_prefixes=loaded.limits.forks_anywhere,
            weights_bytes=model.weights_bytes,
            pool_bytes=context.cells_bytes + context.state_bytes,
            compute_bytes=context.compute_bytes,
            gpu_bytes=model.gpu_bytes + context.gpu_bytes,
            slowest_step_s=loaded.slowest_step_s,
            warnings=model.warnings,
        )

    def stats(self) -> Stats:
        stats = self.engine.stats
        return replace(
            stats,
            waiting=stats.waiting + len(self.intake),
            call_s=max(self.engine.stopwatch.elapsed_s, self.intake.stopwatch.elapsed_s),
        )
