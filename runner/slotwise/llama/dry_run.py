"""What libllama would allocate for a model, found without allocating it."""

from collections import Counter
from pathlib import Path

import llama_cpp

from slotwise.llama.context import open_context
from slotwise.llama.embedder import embedding_sizes, embedding_window
from slotwise.llama.log import Log
from slotwise.llama.weights import Placement, Weights
from slotwise.placement.sizing import GPU_CELLS, ContextSizes
from slotwise.settings import Settings


class DryRun(Weights):
    def __init__(self, path: Path, placement: Placement, settings: Settings) -> None:
        super().__init__(path, placement, dry=True)
        self.embedding_window = embedding_window(self, settings.ctx)
        self._kv_type = settings.kv_type if self.generates_text else "f16"
        self._logs: dict[ContextSizes, Log] = {}

    def context_log(self, sizes: ContextSizes) -> Log:
        """What libllama says as it makes a context. An embedding model's has one size."""
        if not self.generates_text:
            sizes = embedding_sizes(self.embedding_window, sizes.threads)
        if sizes not in self._logs:
            pointer, self._logs[sizes] = open_context(self, sizes, self._kv_type)
            llama_cpp.llama_free(pointer)
        return self._logs[sizes]

    def compute_bytes(self, sizes: ContextSizes) -> Counter[str]:
        """By device. An embedding model has no pool, so its cells count here."""
        # Even a dry context keeps a record of each cell, so the largest pools are scaled up to.
        cells = min(sizes.cells, GPU_CELLS)
        log = self.context_log(sizes._replace(cells=cells))
        found = log.buffers("compute")
        lines = [] if self.generates_text else log.find(r"^llama_kv_cache: size = +([\d.]+) MiB")
        extra = sum(int(float(line[1]) * 2**20) for line in lines)
        scaled = Counter(
            {name: size * sizes.cells // cells + extra for name, size in found.items()}
        )
        return scaled + log.buffers("output")
