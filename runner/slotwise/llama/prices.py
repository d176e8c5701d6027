"""The first estimate of what batches cost. The core corrects it from the steps that it measures.

The CPU's ratios were measured with Q8_0 weights. The GPU's follow from bandwidth and FLOPs.
"""

from typing import NamedTuple

from slotwise.core.costs import Costs, Work
from slotwise.llama.model import Model
from slotwise.settings import KvType

_NEVER_TILED = 1 << 30


class _Ratios(NamedTuple):
    # What reading the weights once costs, in tokens.
    pass_tokens: float
    # How much slower each kind of attention is than the weights' products, for each FLOP.
    row: float
    tile: float
    masked: float
    tile_tokens: int
    lone_pass: float = 1.0


_REPACKED = _Ratios(pass_tokens=12, row=16, tile=6, masked=0.8, tile_tokens=64)
# On weights as the file has them, four tokens take over three times as long as one.
_CPU = _REPACKED._replace(lone_pass=0.3)
_GPU = _Ratios(pass_tokens=100, row=48, tile=2, masked=2, tile_tokens=8)


def first_costs(model: Model, kv_type: KvType, pass_s: float) -> Costs:
    """`pass_s` is the time of a batch of one token. It sets the scale and no ratio."""
    ratios = _GPU if model.plan.gpus else _REPACKED if model.plan.repack else _CPU
    token_s = pass_s / (ratios.lone_pass * ratios.pass_tokens + 1)
    output_share = min(0.5, model.vocabulary * model.width / model.parameters)
    pair_s = token_s * 2 * model.layers * model.width / model.parameters
    prices = Work(
        passes=ratios.pass_tokens * token_s,
        tokens=token_s,
        outputs=token_s * output_share,
        row_pairs=pair_s * ratios.row,
        tile_pairs=pair_s * ratios.tile,
        masked_pairs=pair_s * ratios.masked,
    )
    tiles = model.plan.gpus or kv_type in ("f16", "f32")
    return Costs(prices, ratios.tile_tokens if tiles else _NEVER_TILED, ratios.lone_pass)
