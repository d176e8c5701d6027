"""Chooses a tile for each product: the fastest of those that give the same bits as a fixed one."""

import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import triton
from numpy.typing import NDArray

from slotwise.kernels.cache import cached
from slotwise.kernels.cuda.device import Array, Device, Launch, download
from slotwise.kernels.cuda.products import Product, Tile, launch, multiply

# It fits every card, and its bits are the right ones.
REFERENCE = Tile(32, 64, 128, 4, 4)
TILES = (
    Tile(16, 64, 256, 4, 4),
    REFERENCE,
    Tile(64, 64, 128, 4, 4),
    Tile(128, 64, 64, 4, 4),
    Tile(128, 128, 64, 8, 4),
    Tile(256, 128, 64, 8, 4),
    Tile(128, 128, 64, 8, 4, halves=True),
    Tile(256, 128, 64, 8, 4, halves=True),
)
# The interpreter's time goes by the number of programs.
_INTERPRETED = Tile(64, 256, 256, 4, 1)
_CHECKED_TOKENS = 40
# Timed runs go round this many bytes of weights, so that a card's cache does not hold them.
_ROTATED_BYTES, _MOST_ROTATED = 256 << 20, 12


class Tiles:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._chosen: dict[str, Tile] = {}
        # By a product's kind and a tile.
        self._exact: dict[tuple[str, Tile], bool] = {}
        self._noise = np.random.default_rng(0).standard_normal(1 << 20).astype(np.float16)

    def choose(self, products: Iterable[Product]) -> None:
        """It overwrites their inputs, scales, outputs, counts and routings."""
        alike = defaultdict(list)
        for product in sorted(products, key=lambda product: product.size):
            if (key := _key(product)) not in self._chosen:
                alike[key].append(product)
        if not self._device.capability:
            self._chosen |= dict.fromkeys(alike, _INTERPRETED)
            return

        def timed() -> bytes:
            firsts = [group[0] for group in alike.values()]
            self._device.compile(
                launch(each, tile) for each in firsts for tile in (REFERENCE, *_candidates(each))
            )
            return json.dumps({key: self._fastest(group) for key, group in alike.items()}).encode()

        facts = self._device.name, triton.__version__, multiply.cache_key, TILES, sorted(alike)
        for key, tile in json.loads(cached("tiles", facts, timed)).items():
            self._chosen[key] = Tile(*tile)

    def launches(self, product: Product) -> list[Launch]:
        """For a product like one that `choose` was given."""
        return [launch(product, self._chosen[_key(product)])]

    def _fastest(self, group: Sequence[Product]) -> Tile:
        first = group[0]
        tiles = [tile for tile in _candidates(first) if self._may_run(first, tile)] or [REFERENCE]
        rotated = group[: min(_MOST_ROTATED, 1 + _ROTATED_BYTES // first.matrix.layout.size_bytes)]
        # Layers mostly share their inputs.
        for each in {each[1:]: each for each in rotated}.values():
            self._fill(each, each.size)
        return min(tiles, key=lambda tile: self._device.seconds([launch(p, tile) for p in rotated]))

    def _may_run(self, product: Product, tile: Tile) -> bool:
        if (key := (_kind(product), tile)) not in self._exact:
            self._exact[key] = self._device.fits(launch(product, tile)) and np.array_equal(
                self._bits(product, tile, poison=0xFF), self._bits(product, REFERENCE, poison=0xFE)
            )
        return self._exact[key]

    def _bits(self, product: Product, tile: Tile, poison: int) -> NDArray[Any]:
        tokens = min(product.size, _CHECKED_TOKENS)
        out = product.out[:tokens].view(np.uint8, product.out[:tokens].size_bytes)
        self._fill(product, tokens)
        self._device.write(out, np.full(out.shape, poison, np.uint8))
        self._device.run([launch(product, tile)])
        return download(self._device, out)

    def _fill(self, product: Product, tokens: int) -> None:
        """With random inputs for so many tokens, which use the experts evenly."""
        write = self._device.write
        write(product.count, np.array([tokens], np.int32))
        write(product.inputs, np.resize(self._noise, product.inputs[:tokens].shape))
        if isinstance(product.scales, Array):
            write(product.scales, np.ones(product.scales[:tokens].shape, np.float32))
        if routing := product.routing:
            ids = np.arange(tokens * routing.used) % product.matrix.layout.experts
            write(routing.loads, np.bincount(ids, minlength=routing.loads.shape[0]).astype("i4"))
            write(routing.choices, np.argsort(ids, kind="stable").astype(np.int32))


def _kind(product: Product) -> str:
    """All but its size that a product's code and speed depend on."""
    matrix, inputs, scales, _, _, routing = product
    ways = matrix.halves is None, isinstance(scales, Array), routing and routing.used
    return repr((matrix.layout, inputs.shape[1:], *ways))


def _key(product: Product) -> str:
    return f"{product.size} {_kind(product)}"


def _candidates(product: Product) -> list[Tile]:
    matrix, tokens = product.matrix, product.size
    if product.routing:
        tokens = min(tokens, 2 * tokens * product.routing.used // matrix.layout.experts)
    tokens = max(tokens, 16)
    return [
        tile
        for tile in TILES
        if min(tokens // 4, 128) <= tile.tokens < 2 * tokens
        and not (tile.halves and matrix.halves is None)
    ]
