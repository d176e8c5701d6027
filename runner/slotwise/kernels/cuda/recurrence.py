"""The recurrent layers of Qwen3.5 and 3.6, for runs of any lengths, with a state for each slot.

`runs` has a row for each run: its first token's row in the batch, its number of tokens, its slot,
and its first token's position. A run of no tokens is padding, and one at position 0 starts from a
state of zeros. No two runs have one slot. Every token goes through the same operations in float32,
so its bits depend neither on where its run began nor on the other runs.
"""

import triton
import triton.language as tl

from slotwise.kernels.cuda.device import Array, Launch, jit

# The tile of a batch's convolution, and the channels that a program takes at the start of a run.
_TOKENS, _CHANNELS, _START_CHANNELS = 32, 64, 256
# The value columns of one program. Each is spread over 8 threads, of 4 keys at a time.
_COLUMNS, _KEYS = 16, 32
# So many runs fill any card. A program takes several, so that padding starts no programs.
_RUNS_AT_ONCE = 32
# How many tokens of a run have their inputs on the way from memory.
_TOKENS_AHEAD = tl.constexpr(4)


def convolve(
    runs: Array, most_runs: int, inputs: Array, weights: Array, state: Array, out: Array
) -> list[Launch]:
    """ggml's SSM_CONV. The state is a slot's last `taps - 1` inputs, the oldest first.

    The batch is convolved as if it were one run, and then the start of each run is done again.
    So `out` must not overlap `inputs`, and its rows outside the runs are overwritten too.
    """
    (size, channels), taps = inputs.shape, weights.shape[1]
    grid = triton.cdiv(channels, _CHANNELS), triton.cdiv(size, _TOKENS)
    batch = inputs, weights, out, size, channels, taps, _CHANNELS, _TOKENS
    sizes = channels, taps, _START_CHANNELS, triton.next_power_of_2(taps - 1)
    starts = runs, inputs, weights, state, out, *sizes
    return [
        Launch(_convolve_batch, grid, batch),
        Launch(_convolve_starts, (triton.cdiv(channels, _START_CHANNELS), most_runs), starts, 2),
    ]


def delta_rule(
    runs: Array, most_runs: int, q: Array, k: Array, v: Array, gate: Array, beta: Array,
    state: Array, out: Array,
) -> list[Launch]:  # fmt: skip
    """ggml's GATED_DELTA_NET, with one gate for each head. The width is a power of two.

    As in ggml, head h uses key head `h % key_heads`, a state is indexed by value and then by key,
    and the output is scaled by `width ** -0.5`.
    """
    (_, heads, width), key_heads = v.shape, q.shape[1]
    columns = min(_COLUMNS, width)
    arrays = runs, q, k, v, gate, beta, state, out
    sizes = heads, key_heads, width, columns, min(_KEYS, width)
    grid = width // columns, heads, min(most_runs, _RUNS_AT_ONCE)
    return [Launch(_delta_rule, grid, (*arrays, most_runs, width**-0.5, *sizes))]


@jit
def _convolve_batch(
    inputs: tl.tensor, weights: tl.tensor, out: tl.tensor, size: tl.tensor,
    CHANNELS: tl.constexpr, TAPS: tl.constexpr, PART: tl.constexpr, TOKENS: tl.constexpr,
) -> None:  # fmt: skip
    channel = tl.program_id(0) * PART + tl.arange(0, PART)[None, :]
    row = tl.program_id(1) * TOKENS + tl.arange(0, TOKENS)[:, None]
    live = (row >= TAPS - 1) & (row < size) & (channel < CHANNELS)
    total = tl.zeros((TOKENS, PART), tl.float32)
    for tap in tl.static_range(TAPS):
        value = tl.load(inputs + (row + tap - (TAPS - 1)) * CHANNELS + channel, live, 0.0)
        total = _tap(total, value, weights, channel, tap, CHANNELS, TAPS)
    tl.store(out + row * CHANNELS + channel, total, live)


@jit
def _convolve_starts(
    runs: tl.tensor, inputs: tl.tensor, weights: tl.tensor, state: tl.tensor, out: tl.tensor,
    CHANNELS: tl.constexpr, TAPS: tl.constexpr, PART: tl.constexpr, TOKENS: tl.constexpr,
) -> None:  # fmt: skip
    """The tokens of a run that reach back into its state, and then its new state."""
    run = runs + tl.program_id(1) * 4
    count = tl.load(run + 1)
    if count > 0:
        first, slot, position = tl.load(run), tl.load(run + 2), tl.load(run + 3)
        channel = tl.program_id(0) * PART + tl.arange(0, PART)[None, :]
        token = tl.arange(0, TOKENS)[:, None]
        own = inputs + first * CHANNELS + channel
        # Just past the state, which is where the run's own tokens would follow.
        past = state + (slot.to(tl.int64) + 1) * (TAPS - 1) * CHANNELS + channel
        kept = (token < TAPS - 1) & (channel < CHANNELS)
        live = kept & (token < count)
        total = tl.zeros((TOKENS, PART), tl.float32)
        for tap in tl.static_range(TAPS):
            value = _input(own, past, token + tap - (TAPS - 1), live, position, CHANNELS)
            total = _tap(total, value, weights, channel, tap, CHANNELS, TAPS)
        tl.store(out + (first + token) * CHANNELS + channel, total, live)
        last = _input(own, past, token + count - (TAPS - 1), kept, position, CHANNELS)
        tl.debug_barrier()
        tl.store(past + (token - (TAPS - 1)) * CHANNELS, last, kept)


@jit
def _input(
    own: tl.tensor, past: tl.tensor, token: tl.tensor, live: tl.tensor, position: tl.tensor,
    CHANNELS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The inputs of a run's tokens. Those before its first are negative."""
    earlier = tl.load(past + token * CHANNELS, live & (token < 0) & (token >= -position), 0.0)
    return tl.where(token < 0, earlier, tl.load(own + token * CHANNELS, live & (token >= 0), 0.0))


@jit
def _tap(
    total: tl.tensor, value: tl.tensor, weights: tl.tensor, channel: tl.tensor, tap: tl.constexpr,
    CHANNELS: tl.constexpr, TAPS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    weight = tl.load(weights + channel * TAPS + tap, channel < CHANNELS, 0.0)
    return tl.fma(value, weight, total)


@jit
def _delta_rule(
    runs: tl.tensor, q: tl.tensor, k: tl.tensor, v: tl.tensor, gate: tl.tensor, beta: tl.tensor,
    state: tl.tensor, out: tl.tensor, most_runs: tl.tensor, scale: tl.tensor,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, WIDTH: tl.constexpr, COLUMNS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """Some value columns of one head: for each run, for each token, with the state in registers.

    The state is held as several tiles of KEYS keys, so that most of a sum stays within a thread.
    """
    TILES: tl.constexpr = WIDTH // KEYS
    head, key = tl.program_id(1), tl.arange(0, KEYS)[None, :]
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    for index in range(tl.program_id(2), most_runs, tl.num_programs(2)):
        run = runs + index * 4
        count = tl.load(run + 1)
        if count > 0:
            first, slot, position = tl.load(run), tl.load(run + 2), tl.load(run + 3)
            cells = state + (slot.to(tl.int64) * HEADS + head) * WIDTH * WIDTH
            cells += column[:, None] * WIDTH + key
            memory = _tiles(cells, tl.full(cells.shape, position, tl.int32) > 0, TILES)
            for row in tl.range(first, first + count, num_stages=_TOKENS_AHEAD):
                at, key_at = row * HEADS + head, (row * KEY_HEADS + head % KEY_HEADS) * WIDTH + key
                keys, queries = _tiles(k + key_at, True, TILES), _tiles(q + key_at, True, TILES)
                decay = tl.exp(tl.load(gate + at))
                error = tl.load(v + at * WIDTH + column) - _recall(memory, keys) * decay
                delta = (error * tl.load(beta + at))[:, None]
                updated: tl.tuple = ()
                for tile in tl.static_range(TILES):
                    updated += (tl.fma(delta, keys[tile], memory[tile] * decay),)
                memory = updated
                tl.store(out + at * WIDTH + column, _recall(memory, queries) * scale)
            for tile in tl.static_range(TILES):
                tl.store(cells + tile * KEYS, memory[tile])


@jit
def _tiles(first: tl.tensor, present: tl.tensor, TILES: tl.constexpr) -> tl.tuple:
    """Tiles that lie side by side."""
    tiles: tl.tuple = ()
    for tile in tl.static_range(TILES):
        tiles += (tl.load(first + tile * first.shape[1], present, 0.0),)
    return tiles


@jit
def _recall(memory: tl.tuple, keys: tl.tuple) -> tl.tensor:
    """The state times a vector."""
    total = memory[0] * keys[0]
    for tile in tl.static_range(1, len(memory)):
        total = tl.fma(memory[tile], keys[tile], total)
    return tl.sum(total, 1)
