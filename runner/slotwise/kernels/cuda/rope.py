"""ggml's rotation of queries and keys by position, for text."""

import math

import numpy as np
from numpy.typing import NDArray

from slotwise.kernels.cuda import values
from slotwise.kernels.cuda.memory import Constant, Field, ReadFloats
from slotwise.kernels.cuda.values import Value
from slotwise.kernels.graph import Node, Unsupported

# ggml's modes. The first pairs neighbours, and the others pair the two halves of a head.
_NORMAL, _NEOX, _MROPE, _INTERLEAVED_MROPE = 0, 2, 8, 40

POSITION = values.apply("{0}.to(tl.float32)", values.load(Field("positions"), 1, 1))


class Rotation:
    """Layers with equal parameters share one, so a step computes each sine once."""

    def __init__(self, node: Node) -> None:
        self._factors = node.sources[2]
        self._width = width = node.shape[0]
        _, self._rotated, self._mode, self._smooth, self._trained, *numbers = node.unpack("5i6f5i")
        self._base, self._stretch, self._blend, size, self._fast, self._slow = numbers[:6]
        *self._sections, skipped = numbers[6:]
        if skipped or self._mode not in (_NORMAL, _NEOX, _MROPE, _INTERLEAVED_MROPE):
            raise Unsupported("they do not know its kind of rotary embedding")
        if self._blend:
            size *= 1 - 0.1 * math.log(self._stretch)
        pairs = np.ones(self._rotated // 2)
        sizes = self._by_column(size * pairs, size * pairs, rest=1)
        signs = self._by_column(-size * pairs, size * pairs, rest=0)
        speed, cosine_size, sine_size = (
            values.load(Constant(width, make), 1, width)
            for make in (self._speeds, lambda _: sizes, lambda _: signs)
        )
        angle = values.apply("{0} * {1}", POSITION, speed)
        self._cosine = values.kept(values.apply("tl.cos({0}) * {1}", angle, cosine_size), "token")
        self._sine = values.kept(values.apply("tl.sin({0}) * {1}", angle, sine_size), "token")

    def __call__(self, source: Value) -> Value:
        half = self._rotated // 2
        partner = f"({{0}} + {half}) % {self._rotated}" if self._mode else "{0} ^ 1"
        terms = source, self._cosine, values.permute(source, partner), self._sine
        return values.apply("{0} * {1} + {2} * {3}", *terms)

    def _speeds(self, read: ReadFloats) -> NDArray[np.float64]:
        """The angle of each column at position 1."""
        pair = np.arange(self._rotated // 2)
        speeds = self._base ** (-2.0 * pair / self._rotated)
        if self._factors:
            speeds /= read(self._factors.name)[: len(pair)]
        # YaRN stretches the slow pairs, and leaves the fast ones as they were trained.
        left = np.zeros(len(pair))
        if self._blend:
            low, high = self._pair_with(self._fast), self._pair_with(self._slow)
            if not self._smooth:
                low, high = math.floor(low), math.ceil(high)
            low, high = max(0, low), min(self._rotated - 1, high)
            left = self._blend * (1 - np.clip((pair - low) / max(0.001, high - low), 0, 1))
        speeds *= (self._stretch * (1 - left) + left) * self._turning(pair)
        return self._by_column(speeds, speeds, rest=0)

    def _pair_with(self, turns: float) -> float:
        """The pair that turns so many times over the trained window."""
        ratio = math.log(self._trained / (turns * math.tau), self._base)
        return float(self._rotated * ratio / 2)

    def _turning(self, pair: NDArray[np.int64]) -> NDArray[np.bool_]:
        """M-RoPE gives each pair one of four positions. For text, the fourth is always 0."""
        if self._mode in (_NORMAL, _NEOX):
            return np.ones(len(pair), bool)
        sections = np.array(self._sections)
        sector = pair % sections.sum()
        ends = 3 * sections[sector % 3] if self._mode == _INTERLEAVED_MROPE else sections[:3].sum()
        return np.asarray(sector < ends)

    def _by_column(
        self, first: NDArray[np.float64], second: NDArray[np.float64], rest: float
    ) -> NDArray[np.float64]:
        """From a number for each pair's first column and one for its second."""
        rotated = np.stack([first, second], axis=0 if self._mode else 1).ravel()
        return np.pad(rotated, (0, self._width - self._rotated), constant_values=rest)
