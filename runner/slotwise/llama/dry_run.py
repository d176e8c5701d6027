"""What libllama would allocate for a model, found without allocating it."""

from collections import Counter
from pathlib import Path

import llama_cpp

from slotwise.llama.context import open_context
from slotwise.llama.log import Log
from slotwise.llama.weights import Placement, Weights
from slotwise.placement.sizing import CELL_BLOCK, GPU_CELLS, Sizes, round_up
from slotwise.settings import Settings

# The bounds of the context that an Embedder makes.
_EMBEDDING_INPUTS, _EMBEDDING_WINDOW, _MAX_EMBEDDING_WINDOW = 32, 2048, 8192


class DryRun(Weights):
    def __init__(self, path: Path, placement: Placement, settings: Settings) -> None:
        super().__init__(path, placement, dry=True)
        wanted = min(settings.ctx or _EMBEDDING_WINDOW, _MAX_EMBEDDING_WINDOW)
        self.embedding_window = min(wanted, self.trained_window or wanted)
        self._kv_type = settings.kv_type if self.generates_text else "f16"
        self._logs: dict[Sizes, Log] = {}

    def context_log(self, sizes: Sizes) -> Log:
        """What libllama says as it makes a context. An embedding model's has one size."""
        if not self.generates_text:
            cells = round_up(self.embedding_window, CELL_BLOCK)
            sizes = Sizes(cells, _EMBEDDING_INPUTS, cells, sizes.threads)
        if sizes not in self._logs:
            pointer, self._logs[sizes] = open_context(self, sizes, self._kv_type)
            llama_cpp.llama_free(pointer)
        return self._logs[sizes]

    def compute_bytes(self, sizes: Sizes) -> Counter[str]:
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
