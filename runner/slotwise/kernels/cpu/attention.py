"""Attention that reads a cell once for all the heads of a group and all the tokens of a tile.

A row is one query head of one token. schedule.py says which tokens go over which cells.

    for each tile of tokens, band of K/V heads, and part of the chunks:    threads claim these
        for each chunk of cells, and each head of the band:
            copy its keys and values out of the pool, as floats
            for each 4, 2 or 1 of its viewers' rows:
                scores = the rows' queries · the keys        a lane for each row and cell
                weights = exp(scores - the row's best so far); fade the sums if that best rose
                sums += weights * the values                 a lane for each dimension
    for each row: join its parts and its sink, and divide by the total weight

A band is as many heads as lie in a few cache lines, since memory is slow to give fewer. There is
more than one part only where the threads would otherwise lack work.
"""

from collections.abc import Callable, Iterator
from ctypes import Structure, c_float, c_int8, c_int32, c_uint8, c_uint16, sizeof
from math import e, inf, log2
from operator import add
from typing import Any, NamedTuple

from slotwise.kernels import ggml
from slotwise.kernels.cpu.isa import InstructionSet
from slotwise.kernels.cpu.schedule import (
    CHUNK_CELLS,
    TILE_TOKENS,
    Tile,
    make_schedule,
    tile_count,
    token_count,
)
from slotwise.kernels.cpu.team import LINE_BYTES, Team, kernel
from slotwise.kernels.cpu.vectors import (
    FLOAT,
    Pointer,
    Value,
    Variable,
    as_long_as,
    ceil_div,
    exp2,
    fma,
    fold,
    loop,
    maximum,
    minimum,
    select,
    set_bits,
    splat,
    sum_each,
    tiles,
    vector_of,
    when,
)

MAX_GROUP_HEADS, MAX_HEAD_WIDTH = 16, 512
# A head's width must be a multiple of this.
WIDTH_STEP = 16
_ROW_TILES = (4, 2, 1)
_PIECES_A_THREAD = 3
# In numbers of a cell: eight cache lines of F16.
_BAND_WIDTH = 256
_MAX_ROWS = TILE_TOKENS * MAX_GROUP_HEADS
# Scores are in powers of two, which saves a product in each exponential.
LOG2_E = log2(e)
# Finite, so that a row that has seen no cell yet can subtract it from itself.
NO_SCORE = -1e30


class Attention(Structure):
    """The `op_params` of a node that this kernel computes."""

    _fields_ = (
        ("custom", ggml.CustomParams),
        ("scale", c_float),
        ("softcap", c_float),
        # Which of the workspace's schedules is its mask's, and whether it is the first to need it.
        ("schedule", c_int32),
        ("makes_schedule", c_int32),
    )


class _State(Structure):
    """A row's softmax so far. Its weighted sum of the values follows it."""

    _fields_ = (("best", c_float), ("total", c_float), ("padding", c_uint8 * (LINE_BYTES - 8)))


class _Lists(Structure):
    """Of the chunk in hand: its viewers' rows, each row's bit among viewers, and some scores."""

    _fields_ = (
        ("rows", c_int32 * (_MAX_ROWS + 16)),
        ("bits", c_int32 * (_MAX_ROWS + 16)),
        ("scores", c_float * (CHUNK_CELLS * _ROW_TILES[0])),
    )


class _Head(NamedTuple):
    """A K/V head: which bank of scratch memory has its rows' states, and their scaled queries."""

    number: Value
    bank: Value
    queries: Pointer


# Prefetches a little of the next chunk. It is told how many more cells have been worked on.
_Fetch = Callable[[int], None]


def _read_f16(cell: Pointer, at: Value, lanes: int) -> Value:
    return cell.of(ggml.Half).vector(at, lanes)


def _read_bf16(cell: Pointer, at: Value, lanes: int) -> Value:
    return (cell.of(c_uint16).vector(at, lanes) << 16).view(FLOAT)


def _read_q8_0(cell: Pointer, at: Value, lanes: int) -> Value:
    block = cell.of(ggml.Q8Block)[at // 32]
    quants: Value = block.qs.of(c_int8).vector(at % 32, lanes)
    return quants.to(FLOAT) * splat(block.d, lanes)


def _read_q4_0(cell: Pointer, at: Value, lanes: int) -> Value:
    block = cell.of(ggml.Q4Block)[at // 32]
    quants: Value = (block.qs.vector(at % 16, lanes) >> (at % 32 // 16 * 4)) & 0xF
    return (quants - 8).to(FLOAT) * splat(block.d, lanes)


# libllama turns cells of F32 into F16 before it attends.
CELL_READERS: dict[int, Callable[[Pointer, Value, int], Value]] = {
    ggml.F16: _read_f16,
    ggml.BF16: _read_bf16,
    ggml.Q8_0: _read_q8_0,
    ggml.Q4_0: _read_q4_0,
}


class Sizes:
    """How a node's work is cut up, and the scratch memory that this takes."""

    def __init__(self, node: Pointer, threads: Value) -> None:
        queries, keys, values = (node.src[index] for index in range(3))
        self.key_width, self.value_width, self.kv_heads = keys.ne[0], values.ne[0], keys.ne[2]
        self.group = queries.ne[2] // self.kv_heads
        # The most heads that fit a band and divide the heads evenly.
        band = Variable(1)
        for heads in loop(2, _BAND_WIDTH // self.key_width + 1):
            band.set(select(self.kv_heads % heads == 0, heads, band))
        self.band, self.bands = band.now(), self.kv_heads // band
        tasks = tile_count(node) * self.bands
        # A part should have at least two chunks of the cells that the mask covers.
        most = ceil_div(node.src[3].ne[0] * node.ne[3], 2 * CHUNK_CELLS)
        wanted = select(threads > 1, ceil_div(_PIECES_A_THREAD * threads, tasks), 1)
        self.parts = minimum(wanted, most)
        self.pieces = tasks * self.parts
        self.rows = minimum(token_count(node), TILE_TOKENS) * self.group
        self.state_bytes = sizeof(_State) + 4 * self.value_width
        self.query_floats = self.rows * self.key_width
        floats = self.band * self.query_floats + CHUNK_CELLS * (self.key_width + self.value_width)
        self.thread_bytes = sizeof(_Lists) + 4 * floats
        # Parts keep their states until they are joined. Otherwise a thread reuses its own.
        states = select(self.parts > 1, self.pieces, threads) * self.band * self.rows
        self.scratch_bytes = threads * self.thread_bytes + states * self.state_bytes


def record(module: Any, isa: InstructionSet) -> None:
    with kernel(module, "attend") as (node, team):
        _Attending(isa, node, team).run()


class _Attending:
    def __init__(self, isa: InstructionSet, node: Pointer, team: Team) -> None:
        self._isa, self._lanes, self._node, self._team = isa, isa.lanes, node, team
        self._params = node.op_params.of(Attention)
        self._pools = node.src[1], node.src[2]
        self._softcap = self._params.softcap
        self._sizes = sizes = Sizes(node, team.threads)
        self._schedule = team.workspace.schedules[self._params.schedule].data
        scratch = team.workspace.scratch.data
        self._lists = (scratch + team.thread * sizes.thread_bytes).of(_Lists)
        self._queries = (self._lists + 1).of(c_float)
        self._keys = self._queries + sizes.band * sizes.query_floats
        self._values = self._keys + CHUNK_CELLS * sizes.key_width
        self._states = scratch + team.threads * sizes.thread_bytes

    def run(self) -> None:
        node, team, sizes = self._node, self._team, self._sizes
        with when(self._params.makes_schedule != 0):
            make_schedule(node, self._schedule, team)
            team.wait_for_all()
        for piece in team.claim(sizes.pieces):
            self._attend_piece(piece)
        with when(sizes.parts > 1):
            team.wait_for_all()
            for index in loop(*team.share(token_count(node) * sizes.kv_heads)):
                token, head_index = index // sizes.kv_heads, index % sizes.kv_heads
                bank = (token // TILE_TOKENS * sizes.kv_heads + head_index) * sizes.parts
                self._finish(token, head_index, bank)

    def _attend_piece(self, piece: Value) -> None:
        sizes = self._sizes
        task, part = piece // sizes.parts, piece % sizes.parts
        tile = Tile.of(self._node, self._schedule, task // sizes.bands)
        first_head = task % sizes.bands * sizes.band
        # Each part of a head has a bank of states, and a head's banks follow each other.
        owner = select(sizes.parts > 1, task, self._team.thread)
        first_bank = owner * sizes.band * sizes.parts + part

        def heads() -> Iterator[_Head]:
            for n in loop(0, sizes.band):
                queries = self._queries + n * sizes.query_floats
                yield _Head(first_head + n, first_bank + n * sizes.parts, queries)

        for head in heads():
            self._begin(tile, head)
        for index in loop(part, tile.counts.chunks, sizes.parts):
            chunk = tile.chunks[index]
            fetch_ahead = self._fetcher(tile, chunk, index + sizes.parts, first_head)
            for head in heads():
                self._copy_cells(tile, chunk, head, fetch_ahead)
                self._attend_chunk(tile, chunk, head, fetch_ahead)
        with when(sizes.parts == 1):
            for head in heads():
                for member in loop(0, tile.tokens):
                    self._finish(tile.first_token + member, head.number, head.bank)

    def _fetcher(self, tile: Tile, chunk: Pointer, following: Value, head: Value) -> _Fetch:
        """Has memory work on the band's next chunk while this one is computed, at an even pace."""
        sizes, start, cells = self._sizes, Variable(0), Variable(0)
        with when(following < tile.counts.chunks):
            start.set(tile.chunks[following].start)
            cells.set(tile.chunks[following].cells)
        pools = [(ggml.row(p, 0, head), p.nb[1], 2 * p.ne[0] * sizes.band) for p in self._pools]
        # For each head, a cell is met three times: to copy its key and its value, and to score it.
        steps, fetched, due = 3 * sizes.band * chunk.cells, Variable(0), Variable(0)

        def fetch_ahead(taken: int) -> None:
            due.add(taken * cells)
            for _ in as_long_as(lambda: (fetched * steps < due) & (fetched < cells)):
                for base, stride, size_bytes in pools:
                    cell = base + tile.cells[start + fetched] * stride
                    for at in loop(0, size_bytes, LINE_BYTES):
                        (cell + at).prefetch()
                fetched.add(1)

        return fetch_ahead

    def _state(self, bank: Value, row: Value) -> Pointer:
        sizes = self._sizes
        state: Pointer = self._states + (bank * sizes.rows + row) * sizes.state_bytes
        return state.of(_State)

    def _place(self, copies: Pointer, dimension: Value, cell: Value) -> Pointer:
        """The copies have a register's worth of each cell in turn, and then the next of each."""
        return copies + dimension * CHUNK_CELLS + cell * self._lanes

    def _begin(self, tile: Tile, head: _Head) -> None:
        """Scales the rows' queries, and empties their states."""
        sizes, queries, lanes = self._sizes, self._node.src[0], self._lanes
        scale = self._params.scale * LOG2_E
        # A softcap needs tanh(score / softcap), which `_score` works out from exp of twice that.
        scale *= select(self._softcap != 0.0, 2.0 / self._softcap, 1.0)
        for member in loop(0, tile.tokens):
            token = tile.first_token + member
            place, slice_ = token % queries.ne[1], token // queries.ne[1]
            for offset in loop(0, sizes.group):
                row = member * sizes.group + offset
                query_head = head.number * sizes.group + offset
                query = ggml.row(queries, place, query_head, slice_).of(c_float)
                for at in loop(0, sizes.key_width, lanes):
                    head.queries[row * sizes.key_width + at] = query.vector(at, lanes) * scale
                state = self._state(head.bank, row)
                state.best, state.total = NO_SCORE, 0.0
                for at in loop(0, sizes.value_width, lanes):
                    _sums(state)[at] = splat(0.0, lanes)

    def _copy_cells(self, tile: Tile, chunk: Pointer, head: _Head, fetch_ahead: _Fetch) -> None:
        lanes, start, cells = self._lanes, chunk.start, chunk.cells
        for pool, copies in zip(self._pools, (self._keys, self._values), strict=True):
            base, stride, width = ggml.row(pool, 0, head.number), pool.nb[1], pool.ne[0]
            for kind, read in CELL_READERS.items():
                with when(pool.type == kind):
                    for index in loop(0, cells):
                        fetch_ahead(1)
                        cell = base + tile.cells[start + index] * stride
                        for at in loop(0, width, WIDTH_STEP):
                            for part in range(0, WIDTH_STEP, lanes):
                                floats = read(cell, at + part, lanes)
                                self._place(copies, at + part, index)[0] = floats
        with when(chunk.mixed != 0):
            for index in loop(0, cells):
                self._contain_overflow(index)

    def _contain_overflow(self, index: Value) -> None:
        """A weight of 0 times an infinite value is NaN, and would spoil another sequence's row.

        So the fault moves from the value to the key, which only the cell's viewers use.
        """
        lanes = self._lanes
        faults = Variable(splat(0.0, lanes))
        for at in loop(0, self._sizes.value_width, lanes):
            value = self._place(self._values, at, index).vector(0, lanes)
            faults.add(value * 0.0)
            self._place(self._values, at, index)[0] = select(abs(value) < inf, value, 0.0)
        key = self._keys + index * lanes
        key[0] = key.vector(0, lanes) + faults

    def _attend_chunk(self, tile: Tile, chunk: Pointer, head: _Head, fetch_ahead: _Fetch) -> None:
        lists, group, count = self._lists, self._sizes.group, Variable(0)
        for member in set_bits(chunk.viewers):
            for offset in loop(0, group):
                lists.rows[count], lists.bits[count] = member * group + offset, 1 << member
                count.add(1)
        # Three rows are quicker as four, with the last one twice, than as two and one.
        lists.rows[count], lists.bits[count] = lists.rows[count - 1], lists.bits[count - 1]
        for first, size in tiles(0, count + (count % 4 == 3), _ROW_TILES):
            rows = [lists.rows[first + offset] for offset in range(size)]
            states = [self._state(head.bank, row) for row in rows]
            queries = [head.queries + row * self._sizes.key_width for row in rows]
            best = self._score(tile, chunk, queries, lists.bits.vector(first, size), fetch_ahead)
            self._add_values(chunk.cells, states, self._weigh(chunk.cells, states, best))

    def _score(
        self, tile: Tile, chunk: Pointer, queries: list[Pointer], bits: Value, fetch_ahead: _Fetch
    ) -> Value:
        """Fills the list of scores, with the rows of each cell in turn. Returns each row's best."""
        lanes, width, cells = self._lanes, self._sizes.key_width, chunk.cells
        rows = len(queries)
        # One vector of scores has every row, for this many cells.
        across = lanes // rows
        viewers = tile.viewers + chunk.start
        cell_of_lane = [lane // rows for lane in range(lanes)]
        best = Variable(splat(NO_SCORE, lanes))
        for first in loop(0, cells, across):
            fetch_ahead(across)
            dots = [Variable(splat(0.0, lanes)) for _ in range(lanes)]
            for at in loop(0, width, lanes):
                parts = [query.vector(at, lanes) for query in queries]
                for cell in range(across):
                    key = self._place(self._keys, at, first + cell).vector(0, lanes)
                    for row, part in enumerate(parts):
                        dot = dots[cell * rows + row]
                        dot.set(fma(part, key, dot))
            scores = Variable(sum_each(dots))
            with when(self._softcap != 0.0):
                tanh = 1.0 - 2.0 / (exp2(select(scores > 60.0, 60.0, scores)) + 1.0)
                scores.set(tanh * (self._softcap * LOG2_E))
            seen = (viewers.vector(first, across).pick(cell_of_lane) & _by_row(bits, lanes)) != 0
            scores.set(select(seen & (vector_of(cell_of_lane) < cells - first), scores, -inf))
            self._lists.scores[first * rows] = scores
            best.set(maximum(scores, best))
        return fold(maximum, best, period=rows)

    def _weigh(self, cells: Value, states: list[Pointer], best: Value) -> Value:
        """Turns the scores into weights. Returns what each row's earlier weights fade by."""
        lanes, scores = self._lanes, self._lists.scores
        before = _by_row(vector_of([state.best for state in states]), lanes)
        best, total = maximum(best, before), Variable(splat(0.0, lanes))
        for at in loop(0, cells * len(states), lanes):
            scores[at] = weights = exp2(scores.vector(at, lanes) - best)
            total.add(weights)
        fade, earlier = exp2(before - best), _by_row(vector_of([s.total for s in states]), lanes)
        totals = fma(earlier, fade, fold(add, total, period=len(states)))
        for row, state in enumerate(states):
            state.best, state.total = best[row], totals[row]
        return fade

    def _add_values(self, cells: Value, states: list[Pointer], fade: Value) -> None:
        lanes, rows = self._lanes, len(states)
        # Half the registers hold sums.
        most = min(8, self._isa.registers // 2 // rows) * lanes
        widths = [width for width in (128, 64, 32, WIDTH_STEP) if width <= most]
        for first, width in tiles(0, self._sizes.value_width, widths):
            places = [first + offset for offset in range(0, width, lanes)]
            sums = [
                [Variable(_sums(state).vector(at, lanes) * fade[row]) for at in places]
                for row, state in enumerate(states)
            ]
            for cell in loop(0, cells):
                values = [self._place(self._values, at, cell).vector(0, lanes) for at in places]
                for row in range(rows):
                    weight = self._lists.scores[cell * rows + row]
                    for total, value in zip(sums[row], values, strict=True):
                        total.set(fma(weight, value, total))
            for state, totals in zip(states, sums, strict=True):
                for at, total in zip(places, totals, strict=True):
                    _sums(state)[at] = total

    def _finish(self, token: Value, head: Value, first_bank: Value) -> None:
        """Writes a token's rows for one K/V head. A sink takes weight, and has no value."""
        sizes, lanes, sinks = self._sizes, self._lanes, self._node.src[4]
        for offset in loop(0, sizes.group):
            row = token % TILE_TOKENS * sizes.group + offset
            query_head = head * sizes.group + offset
            sink = Variable(-inf)
            with when(sinks.given):
                sink.set(sinks.data.of(c_float)[query_head] * LOG2_E)
            best = Variable(maximum(sink, NO_SCORE))
            for bank in loop(first_bank, first_bank + sizes.parts):
                best.set(maximum(self._state(bank, row).best, best))
            total = Variable(exp2(splat(sink - best, 1))[0])
            for bank in loop(first_bank, first_bank + sizes.parts):
                state = self._state(bank, row)
                # From here on, `best` is what the part fades by.
                state.best = exp2(splat(state.best - best, 1))[0]
                total.add(state.total * state.best)
            inverse = select(total == 0.0, 0.0, 1.0 / total)
            output = ggml.row(self._node, query_head, token).of(c_float)
            for at in loop(0, sizes.value_width, lanes):
                joined = Variable(splat(0.0, lanes))
                for bank in loop(first_bank, first_bank + sizes.parts):
                    state = self._state(bank, row)
                    joined.set(fma(_sums(state).vector(at, lanes), state.best, joined))
                output[at] = joined * inverse


def _sums(state: Pointer) -> Pointer:
    return (state + 1).of(c_float)


def _by_row(rows: Value, lanes: int) -> Value:
    """Repeats a number for each row, as the lanes of scores do."""
    return rows.pick([lane % rows.lanes for lane in range(lanes)])
