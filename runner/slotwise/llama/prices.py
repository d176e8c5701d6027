"""The first estimate of what batches cost. The core corrects it from the steps that it measures.

The CPU's ratios were measured with Q8_0 weights. The GPU's follow from bandwidth and FLOPs.
"""

from typing import NamedTuple

from slotwise.engine.core.costs import Costs, Work
from slotwise.llama.model import LlamaModel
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
# With slotwise's products, the faster they are, the more of a pass is spent waiting for memory.
_AVX2, _VNNI = _REPACKED._replace(pass_tokens=5), _REPACKED._replace(pass_tokens=16)
# With slotwise's attention: fetching a cell for a run, and going over it for a token.
_OUR_FETCH, _OUR_PAIR = 5.0, 2.5
_GPU = _Ratios(pass_tokens=100, row=48, tile=2, masked=2, tile_tokens=8)


def by_flops(model: LlamaModel, token_s: float) -> tuple[float, float]:
    """The time of a row of logits, and of a token's attention to one cell, at a token's speed."""
    output_share = min(0.5, model.vocabulary * model.width / model.parameters)
    return token_s * output_share, token_s * 2 * model.layers * model.width / model.parameters


def first_costs(model: LlamaModel, kv_type: KvType, pass_s: float) -> Costs:
    """`pass_s` is the time of a batch of one token. It sets the scale and no ratio."""
    plan = model.plan
    ratios = _GPU if plan.gpus else _REPACKED if plan.ggml_repacks else _CPU
    if plan.kernels.formats:
        ratios = _VNNI if "VNNI" in plan.kernels.instruction_set else _AVX2
    token_s = pass_s / (ratios.lone_pass * ratios.pass_tokens + 1)
    output_s, pair_s = by_flops(model, token_s)
    prices = Work(
        passes=ratios.pass_tokens * token_s,
        tokens=token_s,
        outputs=output_s,
        row_pairs=pair_s * ratios.row,
        tile_pairs=pair_s * ratios.tile,
        masked_pairs=pair_s * ratios.masked,
    )
    if plan.kernels.attention:
        prices = prices._replace(row_pairs=pair_s * _OUR_FETCH, tile_pairs=pair_s * _OUR_PAIR)
        return Costs(prices, tile_tokens=0)
    tiles = plan.gpus or kv_type in ("f16", "f32")
    return Costs(prices, ratios.tile_tokens if tiles else _NEVER_TILED, ratios.lone_pass)
