"""Before a model is ready: are our logits libllama's, and are they the same bits in every batch?

The batches also run every captured graph, so whatever would fault or run out does so now.
"""

from array import array
from collections.abc import Sequence
from contextlib import closing

import numpy as np
from numpy.typing import NDArray

from slotwise.engine.backend import DRAWN, UNUSABLE, SamplingState, Scoring, Tokenizer
from slotwise.engine.core.step import Fork, Operation, Run, Trim
from slotwise.kernels.cache import cached
from slotwise.kernels.cuda.attention import BLOCK, SEGMENT
from slotwise.kernels.cuda.device import DeviceFault, download
from slotwise.kernels.cuda.executor import Executor, Sizes
from slotwise.kernels.cuda.sampling import DeviceSampler
from slotwise.llama.context import Context
from slotwise.llama.model import LlamaModel
from slotwise.models.fingerprint import fingerprint
from slotwise.placement.sizing import CELL_BLOCK, ContextSizes
from slotwise.settings import Settings
from slotwise_protocol.request import Options

Logits = NDArray[np.float32]

# On noise a trained model is chaotic, and would magnify rounding.
_TEXT = (
    "The ferry leaves at {0} o'clock, and takes {1} minutes to reach the island. Walkers follow "
    "the cliff path north to the lighthouse, where a keeper once logged every ship that passed. "
    "In winter the harbour café closes early, so bring bread, cheese and a flask of tea.\n"
)
_COMPARED_TOKENS, _COMPARED_ROWS = BLOCK + 8, 8
# As a share of the logits' spread. ggml rounds its inputs to 8 bits, which can make a tenth.
_MOST_GAP = 0.2


def check_text(tokenizer: Tokenizer, sizes: Sizes, slow: bool) -> "array[int]":
    """It reaches into a second segment, where the window and the device's speed allow."""
    wanted = 2 * BLOCK + 8 if slow else SEGMENT + 2 * BLOCK
    text = "".join(_TEXT.format(hour, 7 * hour) for hour in range(1, 40))
    length = min(wanted, sizes.window, sizes.cells // 2)
    return array("i", tokenizer.encode(text, add_bos=True)[:length])


def reference_logits(model: LlamaModel, settings: Settings, text: "array[int]") -> Logits:
    """Plain libllama's, on the CPU. That is slow for a large model, so they are kept."""
    tokens = text[:_COMPARED_TOKENS]

    def compute() -> bytes:
        sizes = ContextSizes(CELL_BLOCK, 1, CELL_BLOCK, model.plan.threads)
        with closing(Context(model, sizes, "f16")) as context:
            run = Run(0, 0, tokens, min(len(tokens), _COMPARED_ROWS))
            return context.execute((), [run]).astype(np.float16).tobytes()

    found = cached("logits", (fingerprint(model.path, settings), tokens), compute)
    return np.frombuffer(found, np.float16).astype(np.float32).reshape(-1, model.vocabulary)


class Check:
    def __init__(self, executor: Executor, text: "array[int]") -> None:
        self._executor, self._text = executor, text

    def agrees_with(self, reference: Logits) -> None:
        """The median, since an expert that is chosen by a hair may differ for a token."""
        run = Run(0, 0, self._text[:_COMPARED_TOKENS], len(reference))
        found = self._run([], [run], range(len(reference)))
        self._executor.apply([Trim(0, 0)])
        gap = np.median((found - reference).std(axis=1) / reference.std(axis=1))
        if not gap <= _MOST_GAP:
            raise DeviceFault(f"their logits differ from libllama's by {gap:.0%} of their spread")

    def is_exact(self) -> None:
        """The last token in one prompt, and then after chunks, on a fork, in each size of crowd."""
        executor, text, sizes = self._executor, self._text, self._executor.sizes
        self._prefill(len(text), sizes.tokens)
        (alone,) = self._run([Trim(0, 0)], [], [0])
        self._prefill(len(text) - 1, min(sizes.tokens, 5 * BLOCK // 3))
        for size in executor.captured_sizes if executor.device.capability else (8,):
            size = min(size, executor.table.free_cells)
            streams = min(-(-size // 2), sizes.outputs, sizes.slots * 7 // 8 - 1)
            forks = [Fork(0, slot, len(text) - 1) for slot in range(1, streams + 1)]
            runs = [Run(slot, length, text[-1:], 1) for _, slot, length in forks]
            starts = range(streams, size, sizes.window)
            for slot, start in zip(range(streams + 1, sizes.slots), starts, strict=False):
                stranger = np.resize(text[::-1], min(size - start, sizes.window))
                runs.append(Run(slot, 0, array("i", stranger), 0))
            for logits in self._run(forks, runs, [0, streams - 1]):
                # The interpreter's sums depend on their shapes.
                slack = 0 if executor.device.capability else 0.02 * alone.std()
                if not np.abs(logits - alone).max() <= slack:
                    raise DeviceFault(f"their logits change in a batch of {size} tokens")
            executor.apply([Trim(run.slot, 0) for run in runs])
        executor.apply([Trim(0, 0)])

    def draws_right(self, sampler: DeviceSampler) -> None:
        (logits,) = self._run([], [Run(0, 0, self._text[:2], 1)], [0])
        self._executor.apply([Trim(0, 0)])
        state = SamplingState(Options(presence_penalty=1), 0, 0, self._text, self._text[:1])
        asked = sampler.ask([0], np.zeros(1, np.int32), [state], [Scoring(0, [DRAWN], 1)])
        (token,), ((logprobs, (best,)),) = asked()
        expected = logits[[token, best]] - np.logaddexp.reduce(logits, dtype=np.float64)
        if (
            token == UNUSABLE
            or logits[best] < logits.max()
            or abs(logprobs - expected).max() > 0.01
        ):
            raise DeviceFault("their sampler misreads the logits")

    def _prefill(self, length: int, chunk: int) -> None:
        for start in range(0, length, chunk):
            self._run([], [Run(0, start, self._text[start : min(length, start + chunk)], 1)], [])

    def _run(
        self, operations: Sequence[Operation], runs: Sequence[Run], rows: Sequence[int]
    ) -> Logits:
        executor = self._executor
        executor.apply(operations)
        if runs:
            executor.forward(executor.send(runs))
        return np.array([download(executor.device, executor.logits[row]) for row in rows])
