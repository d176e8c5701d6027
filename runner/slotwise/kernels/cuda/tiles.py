"""Chooses a tile for each product: the fastest of those that give the same bits as a fixed one."""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import triton
from numpy.typing import NDArray

from slotwise.kernels.cache import cached
from slotwise.kernels.cuda.device import Array, Device, Launch, download
from slotwise.kernels.cuda.products import Product, Tile, launch, multiply

# The first of each list is the reference, whose bits are the right ones. It fits with any format.
# On sm_90, four warps multiply together. Do not cap their registers: such a tile is fast, but on an
# H100 it gave wrong bits now and then, and so could pass the check below.
_HOPPER_TILES = (
    Tile(32, 64, 128, 4, 4),
    Tile(16, 64, 128, 4, 5),
    Tile(16, 64, 256, 4, 4),
    Tile(16, 32, 256, 2, 5, reordered=True),
    Tile(32, 64, 256, 4, 4),
    Tile(32, 128, 128, 8, 4),
    Tile(64, 64, 128, 4, 4),
    Tile(128, 64, 128, 4, 4),
    Tile(128, 128, 64, 8, 4),
    Tile(128, 256, 64, 8, 5),
    Tile(256, 128, 64, 8, 4),
    Tile(128, 64, 128, 4, 4, halves=True),
    Tile(128, 128, 64, 8, 4, halves=True),
    Tile(128, 256, 64, 8, 4, halves=True, bulk=True),
    Tile(128, 64, 64, 4, 8, halves=True, bulk=True),
    Tile(256, 128, 64, 8, 4, halves=True, bulk=True),
    Tile(256, 128, 64, 8, 4, halves=True),
)
_OTHER_TILES = (
    Tile(32, 64, 128, 4, 4, reordered=True),
    Tile(8, 64, 256, 4, 3, reordered=True),
    Tile(16, 32, 256, 2, 4, reordered=True),
    Tile(64, 64, 128, 4, 3, reordered=True),
    Tile(64, 128, 64, 4, 4, reordered=True),
    Tile(128, 128, 64, 8, 4, reordered=True),
    Tile(128, 128, 64, 8, 3, halves=True),
)
# The interpreter's time goes by the number of programs.
_INTERPRETED = Tile(64, 256, 256, 4, 1)
_CHECKED_TOKENS = 64
# Timed runs go round this many bytes of weights, so that a card's cache does not hold them.
_ROTATED_BYTES, _MOST_ROTATED = 256 << 20, 12


def tiles_for(capability: int) -> Sequence[Tile]:
    return _HOPPER_TILES if capability == 90 else _OTHER_TILES


class Tiles:
    def __init__(self, device: Device) -> None:
        self._device, self._tiles = device, tiles_for(device.capability)
        self._chosen: dict[str, Tile] = {}
        self._noise = np.random.default_rng(0).standard_normal(1 << 18).astype(np.float16)

    def choose(self, products: Iterable[Product]) -> None:
        """It overwrites their inputs, scales, outputs, counts and routings."""
        alike, device = defaultdict(list), self._device
        for product in products:
            alike[_key(product)].append(product)
        if not device.capability:
            self._chosen |= dict.fromkeys(alike, _INTERPRETED)
            return
        facts = device.name, triton.__version__, multiply.cache_key, self._tiles, sorted(alike)
        found = cached("tiles", facts, lambda: json.dumps(self._time(alike)).encode())
        self._chosen |= {key: Tile(*tile) for key, tile in json.loads(found).items()}
        device.compile(each for group in alike.values() for each in self.launches(group[0]))

    def launches(self, product: Product) -> list[Launch]:
        """For a product like one that `choose` was given."""
        return [launch(product, self._chosen[_key(product)])]

    def _time(self, alike: Mapping[str, Sequence[Product]]) -> dict[str, Tile]:
        firsts = sorted((group[0] for group in alike.values()), key=lambda each: each.size)
        largest = {_kind(product): product for product in firsts}
        wanted: dict[str, set[Tile]] = defaultdict(set)
        for product in firsts:
            wanted[_kind(product)].update(self._candidates(product))
        self._device.compile(
            launch(largest[kind], tile) for kind in wanted for tile in wanted[kind]
        )
        exact = {kind: self._exact(largest[kind], tiles) for kind, tiles in wanted.items()}
        return {key: self._fastest(group, exact[_kind(group[0])]) for key, group in alike.items()}

    def _candidates(self, product: Product) -> list[Tile]:
        """The reference, and those that suit so many tokens."""
        matrix, tokens = product.matrix, product.size
        if product.routing:
            tokens = min(tokens, 2 * tokens * product.routing.used // matrix.layout.experts)
        reference, *others = self._tiles
        return [reference] + [
            tile
            for tile in others
            if min(tokens // 4, 128) <= tile.tokens < 2 * max(tokens, 16)
            and not (tile.halves and matrix.halves is None)
        ]

    def _exact(self, product: Product, tiles: set[Tile]) -> set[Tile]:
        """An output that a tile leaves unwritten differs too, as the two poisons do."""
        right = self._bits(product, self._tiles[0], poison=0xFE)
        fitting = (tile for tile in tiles if self._device.fits(launch(product, tile)))
        return {tile for tile in fitting if np.array_equal(self._bits(product, tile, 0xFF), right)}

    def _fastest(self, group: Sequence[Product], exact: set[Tile]) -> Tile:
        first = group[0]
        count = min(_MOST_ROTATED, 1 + _ROTATED_BYTES // first.matrix.layout.size_bytes)
        # Only the weights change, as one product's output may lie where another's routing does.
        rotated = [replace(first, matrix=each.matrix) for each in group[:count]]
        self._fill(first, first.size)
        return min(
            (tile for tile in self._candidates(first) if tile in exact),
            key=lambda tile: self._device.seconds([launch(each, tile) for each in rotated]),
        )

    def _bits(self, product: Product, tile: Tile, poison: int) -> NDArray[Any]:
        tokens = min(product.size, _CHECKED_TOKENS)
        out = product.out.view(np.uint8, product.out[:tokens].size_bytes)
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
    matrix, routing = product.matrix, product.routing
    ways = matrix.halves is None, isinstance(product.scales, Array), routing and routing.used
    return repr((matrix.layout, product.inputs.shape[1:], *ways))


def _key(product: Product) -> str:
    return f"{product.size} {_kind(product)}"
