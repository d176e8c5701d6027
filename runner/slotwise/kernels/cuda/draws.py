"""The kernels that draw and score tokens. `sampling.py` writes their input and launches them.

A row of logits is cut into blocks. `survey` reads it once, with many programs, and notes three
figures for each block. One program for each row, `draw` or `score`, then reads only the blocks that
those figures leave in doubt. No program looks at another row, so a row's bits are its own.

Before those, `edit` puts a bias and penalties into the logits. After them, `restore` undoes that.

Tokens are ordered by a rank: the higher logit first, and then the lower id. Top-k, top-p and min-p
each keep the tokens from some rank up, which is called a floor.
"""

import triton.language as tl

from slotwise.kernels.cuda.device import jit

BLOCK = tl.constexpr(128)
# The blocks that a program holds at once, in `survey` and in `draw`.
PART, TILE = tl.constexpr(32), tl.constexpr(64)

# The input is an array of 32-bit words, with a record for each row that is drawn from or scored.
RECORD = tl.constexpr(20)
# The settings of a draw. A seed takes two words. COLDNESS is log2(e) over the temperature.
SEED, TOP_K, TOP_P, LOG_MIN_P, COLDNESS = map(tl.constexpr, (0, 2, 3, 4, 5))
# Its penalties, and the word where its mask starts.
REPEAT, FREQUENCY, PRESENCE, MASK = map(tl.constexpr, range(6, 10))
# The lengths of its three lists, and the words where they start. `score` has only the first list.
COUNT, FIRST = tl.constexpr(10), tl.constexpr(13)
BIASED, RECENT, USED = map(tl.constexpr, range(3))
# Its row of `logits`, or -1 for padding; where its token goes in `drawn` and in `last_tokens`; and
# how many tokens were drawn before it.
ROW, INDEX, SLOT, POSITION = map(tl.constexpr, range(16, 20))

# A row's notes, each with a number for every block: its best logit, the sum of exp(logit - best),
# that sum at the temperature and over the tokens still in the draw, and a list of blocks to read.
NOTES = tl.constexpr(4)
_BEST, _MASS, _WEIGHT, _LISTED = map(tl.constexpr, range(4))

_INFINITY, _LOWEST = tl.constexpr(float("inf")), tl.constexpr(-3.4028234663852886e38)
_LAST = tl.constexpr(2**31 - 1)
_LOG2_E = tl.constexpr(1.4426950408889634)
# The entries of a list that a program holds at once.
_ENTRIES = tl.constexpr(1024)


@jit
def edit(
    records: tl.tensor, words: tl.tensor, logits: tl.tensor, saved: tl.tensor,
    VOCABULARY: tl.constexpr,
) -> None:  # fmt: skip
    """Applies the bias and the penalties to a row, which no other record may have.

    The BIASED list is distinct tokens and then their biases. In the USED list, a token that is
    followed by -n counts n times. `saved` gets each token's old logit, at its place in `words`.
    A token that recurs in a list is edited once, as all its entries store the same value.
    """
    record = records + tl.program_id(0) * RECORD
    if tl.load(record + ROW) >= 0:
        line, _ = _source(record, words, logits, VOCABULARY)
        first, count = _save(record, BIASED, line, words, saved, VOCABULARY)
        for start in range(0, count, _ENTRIES):
            at, token, live = _entries(words, first, start, count, VOCABULARY)
            bias = tl.load(words + at + count, live).to(tl.float32, bitcast=True)
            tl.store(line + token, tl.load(saved + at, live) + bias, live)

        first, count = _save(record, RECENT, line, words, saved, VOCABULARY)
        for start in range(0, count, _ENTRIES):
            at, token, live = _entries(words, first, start, count, VOCABULARY)
            old, repeat = tl.load(saved + at, live), _float(record + REPEAT)
            tl.store(line + token, tl.where(old > 0, tl.div_rn(old, repeat), old * repeat), live)

        first, count = _save(record, USED, line, words, saved, VOCABULARY)
        frequency, tallies = _float(record + FREQUENCY), line.to(tl.pointer_type(tl.int32))
        if frequency != 0:
            _tally(tallies, words, first, count, VOCABULARY)
        for start in range(0, count, _ENTRIES):
            at, token, live = _entries(words, first, start, count, VOCABULARY)
            penalty = tl.full((_ENTRIES,), _float(record + PRESENCE), tl.float32)
            if frequency != 0:
                penalty += tl.load(tallies + token, live).to(tl.float32) * frequency
            tl.store(line + token, tl.load(saved + at, live) - penalty, live)


@jit
def restore(
    records: tl.tensor, words: tl.tensor, logits: tl.tensor, saved: tl.tensor,
    VOCABULARY: tl.constexpr,
) -> None:  # fmt: skip
    """Undoes `edit`, the last list first."""
    record = records + tl.program_id(0) * RECORD
    if tl.load(record + ROW) >= 0:
        line, _ = _source(record, words, logits, VOCABULARY)
        for back in tl.static_range(USED + 1):
            first, count = _tokens_of(record, USED - back)
            for start in range(0, count, _ENTRIES):
                at, token, live = _entries(words, first, start, count, VOCABULARY)
                tl.store(line + token, tl.load(saved + at, live), live)
            tl.debug_barrier()


@jit
def survey(
    records: tl.tensor, words: tl.tensor, logits: tl.tensor, notes: tl.tensor,
    VOCABULARY: tl.constexpr, BLOCKS: tl.constexpr,
) -> None:  # fmt: skip
    """Takes the notes on a part of a row."""
    record = records + tl.program_id(1) * RECORD
    if tl.load(record + ROW) >= 0:
        line, mask = _source(record, words, logits, VOCABULARY)
        blocks = tl.program_id(0) * PART + tl.arange(0, PART)
        values, _ = _read(line, mask, blocks, VOCABULARY)
        best = tl.max(values, 1)
        scores = values - tl.maximum(best, _LOWEST)[:, None]
        note = notes + tl.program_id(1) * NOTES * BLOCKS + blocks
        tl.store(note + _BEST * BLOCKS, best)
        tl.store(note + _MASS * BLOCKS, tl.sum(tl.exp2(scores * _LOG2_E), 1))
        tl.store(note + _WEIGHT * BLOCKS, tl.sum(tl.exp2(scores * _float(record + COLDNESS)), 1))


@jit
def draw(
    records: tl.tensor, words: tl.tensor, logits: tl.tensor, notes: tl.tensor,
    drawn: tl.tensor, last_tokens: tl.tensor,
    VOCABULARY: tl.constexpr, BLOCKS: tl.constexpr, SPAN: tl.constexpr,
) -> None:  # fmt: skip
    """Draws a row's token, or gives -1. SPAN is BLOCKS, rounded up to a power of two."""
    record = records + tl.program_id(0) * RECORD
    if tl.load(record + ROW) >= 0:
        line, mask = _source(record, words, logits, VOCABULARY)
        note = notes + tl.program_id(0) * NOTES * BLOCKS
        blocks = tl.arange(0, SPAN)
        maxima = tl.load(note + _BEST * BLOCKS + blocks, blocks < BLOCKS, -_INFINITY)
        best, token = tl.max(maxima, 0), tl.full((), -1, tl.int32)
        if tl.abs(best) < _INFINITY:
            if tl.load(record + TOP_K) == 1:
                block = tl.min(tl.where(maxima == best, blocks, SPAN), 0, keep_dims=True)
                values, tokens = _read(line, mask, block, VOCABULARY)
                token = tl.min(tl.where(values == best, tokens, _LAST))
            else:
                token = _sample(record, line, mask, note, maxima, best, VOCABULARY, BLOCKS)
        tl.store(drawn + tl.load(record + INDEX), token)
        slot = tl.load(record + SLOT)
        tl.store(last_tokens + slot, tl.maximum(token, 0), slot >= 0)


@jit
def score(
    records: tl.tensor, words: tl.tensor, logits: tl.tensor, notes: tl.tensor, drawn: tl.tensor,
    VOCABULARY: tl.constexpr, BLOCKS: tl.constexpr, SPAN: tl.constexpr,
) -> None:  # fmt: skip
    """Writes log-probabilities over a list of tokens, in which -1 - n stands for `drawn[n]`.

    After the list go those of the TOP_K likeliest tokens, and then their ids.
    """
    record = records + tl.program_id(0) * RECORD
    if tl.load(record + ROW) >= 0:
        line, mask = _source(record, words, logits, VOCABULARY)
        note = notes + tl.program_id(0) * NOTES * BLOCKS
        blocks = tl.arange(0, SPAN)
        maxima = tl.load(note + _BEST * BLOCKS + blocks, blocks < BLOCKS, -_INFINITY)
        best = tl.max(maxima, 0)
        # It is NaN if the best is infinite.
        log_total = tl.log(_total(note, maxima, best, BLOCKS))
        listed, count = words + tl.load(record + FIRST), tl.load(record + COUNT)
        out = listed.to(tl.pointer_type(tl.float32))
        for start in range(0, count, _ENTRIES):
            at = start + tl.arange(0, _ENTRIES)
            named = tl.load(listed + at, at < count, 0)
            named = tl.where(named < 0, tl.load(drawn - 1 - named, named < 0, 0), named)
            logit = tl.load(line + named, (named >= 0) & (named < VOCABULARY), _INFINITY * 0)
            tl.debug_barrier()
            tl.store(out + at, logit - best - log_total, at < count)

        top, ceilings = tl.load(record + TOP_K), _rank(maxima, blocks * BLOCK)
        taken, none = _rank(_INFINITY, 0) + 1, _rank(-_INFINITY, _LAST)
        for place in range(top):
            block = _token(tl.max(ceilings, 0, keep_dims=True)) // BLOCK
            values, tokens = _read(line, mask, block, VOCABULARY)
            ranks = _rank(values, tokens)
            taken = tl.max(tl.where(ranks < taken, ranks, none))
            next_best = tl.max(tl.where(ranks < taken, ranks, none))
            ceilings = tl.where(blocks == _token(taken) // BLOCK, next_best, ceilings)
            tl.store(out + count + place, tl.load(line + _token(taken)) - best - log_total)
            tl.store(listed + count + top + place, _token(taken))


@jit
def _tokens_of(record: tl.tensor, LIST: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The word where a list's tokens start, and their number."""
    count = tl.load(record + COUNT + LIST)
    return tl.load(record + FIRST + LIST), count // 2 if LIST == BIASED else count


@jit
def _entries(
    words: tl.tensor, first: tl.tensor, start: tl.tensor, count: tl.tensor, VOCABULARY: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Of a part of a list: the places in `words`, the tokens, and which of them have a logit."""
    at = first + start + tl.arange(0, _ENTRIES)
    token = tl.load(words + at, at < first + count, -1)
    return at, token, (token >= 0) & (token < VOCABULARY)


@jit
def _save(
    record: tl.tensor, LIST: tl.constexpr, line: tl.tensor, words: tl.tensor, saved: tl.tensor,
    VOCABULARY: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Saves the logits of a list's tokens, after all earlier stores and before any later one."""
    first, count = _tokens_of(record, LIST)
    tl.debug_barrier()
    for start in range(0, count, _ENTRIES):
        at, token, live = _entries(words, first, start, count, VOCABULARY)
        tl.store(saved + at, tl.load(line + token, live), live)
    tl.debug_barrier()
    return first, count


@jit
def _tally(
    tallies: tl.tensor, words: tl.tensor, first: tl.tensor, count: tl.tensor,
    VOCABULARY: tl.constexpr,
) -> None:  # fmt: skip
    """Counts each token's uses in the place of its logit, and strikes out all its entries but one.

    Otherwise one entry could store the new logit before another had read the count.
    """
    for start in range(0, count, _ENTRIES):
        at, token, live = _entries(words, first, start, count, VOCABULARY)
        tl.store(tallies + token, 0, live)
    tl.debug_barrier()
    for start in range(0, count, _ENTRIES):
        at, token, live = _entries(words, first, start, count, VOCABULARY)
        uses = tl.maximum(-tl.load(words + at + 1, at + 1 < first + count, 0), 1)
        earlier = tl.atomic_add(tallies + token, uses, live, sem="relaxed")
        tl.store(words + at, -1, live & (earlier > 0))
    tl.debug_barrier()


@jit
def _sample(
    record: tl.tensor, line: tl.tensor, mask: tl.tensor, note: tl.tensor, maxima: tl.tensor,
    best: tl.tensor, VOCABULARY: tl.constexpr, BLOCKS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Draws among the top k, a block and then a token of it, until top-p and min-p keep the token.

    That needs no sort. A token is kept if those above it hold less than top-p of the mass. If it is
    not, nor is any below it, so the floor rises, and the next try is among fewer.
    """
    blocks = tl.arange(0, maxima.shape[0])
    # No token of a block ranks higher.
    ceilings = _rank(maxima, blocks * BLOCK)
    top_k, top_p, coldness = (
        tl.load(record + TOP_K),
        _float(record + TOP_P),
        _float(record + COLDNESS),
    )
    floor = _rank(_LOWEST, _LAST)
    if top_k > 0:
        floor, listed = _top_k_floor(line, mask, note, maxima, top_k, VOCABULARY, BLOCKS)
        total = _weigh(line, mask, note, listed, floor, best, coldness, VOCABULARY, BLOCKS)
    else:
        total = _total(note, maxima, best, BLOCKS)
    min_p_floor = _rank(best + _float(record + LOG_MIN_P), _LAST)
    seed, position = (
        tl.load((record + SEED).to(tl.pointer_type(tl.int64))),
        tl.load(record + POSITION),
    )

    token = tl.full((), -1, tl.int32)
    while token < 0:
        first, second, _third, _fourth = tl.rand4x(seed, position)
        seed += 1
        weights = tl.load(note + _WEIGHT * BLOCKS + blocks, ceilings >= floor, 0.0)
        block = _pick(weights * tl.exp2((maxima - best) * coldness), first)
        values, tokens = _read(line, mask, block + tl.zeros((1,), tl.int32), VOCABULARY)
        values, tokens = tl.reshape(values, (BLOCK,)), tl.reshape(tokens, (BLOCK,))
        shares = tl.exp2((values - tl.load(note + _BEST * BLOCKS + block)) * coldness)
        tried = block * BLOCK + _pick(tl.where(_reach(values, tokens, floor), shares, 0.0), second)
        rank = _rank(tl.load(line + tried), tried)
        kept = rank >= min_p_floor
        if (top_p < 1) | (rank < min_p_floor):
            floor = tl.maximum(rank + 1, min_p_floor)
            live = _list(note, ceilings >= floor, BLOCKS)
            above = _weigh(line, mask, note, live, floor, best, coldness, VOCABULARY, BLOCKS)
            kept &= (above < top_p * total) | (above == 0)
        token = tl.where(kept, tried, -1)
    return token


@jit
def _top_k_floor(
    line: tl.tensor, mask: tl.tensor, note: tl.tensor, maxima: tl.tensor, k: tl.tensor,
    VOCABULARY: tl.constexpr, BLOCKS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """A floor that k tokens reach, or all the finite ones, and the length of their list of blocks.

    They lie in the k best blocks. One bisection finds those, and another reads only them.
    """
    ceilings = _rank(maxima, tl.arange(0, maxima.shape[0]) * BLOCK)
    # The best token of a block ranks at least so high.
    assured = ceilings - (BLOCK - 1)
    low, end = _rank(_LOWEST, _LAST), tl.max(ceilings, 0) + 1
    high, reached = end, tl.sum((assured >= low).to(tl.int32), 0)
    while reached > k:
        middle = (low & high) + ((low ^ high) >> 1)
        count = tl.sum((assured >= middle).to(tl.int32), 0)
        if count >= k:
            low, reached = middle, count
        else:
            high = middle
    listed = _list(note, ceilings >= low, BLOCKS)
    high, reached = end, _count(line, mask, note, listed, low, VOCABULARY, BLOCKS)
    while reached > k:
        middle = (low & high) + ((low ^ high) >> 1)
        count = _count(line, mask, note, listed, middle, VOCABULARY, BLOCKS)
        if count >= k:
            low, reached = middle, count
        else:
            high = middle
    return low, listed


@jit
def _list(note: tl.tensor, chosen: tl.tensor, BLOCKS: tl.constexpr) -> tl.tensor:
    """Lists the chosen blocks in the notes, and counts them."""
    ones = chosen.to(tl.int32)
    places = _the_list(note, BLOCKS) + tl.cumsum(ones, 0) - 1
    tl.debug_barrier()
    tl.store(places, tl.arange(0, chosen.shape[0]), chosen)
    tl.debug_barrier()
    return tl.sum(ones, 0)


@jit
def _the_list(note: tl.tensor, BLOCKS: tl.constexpr) -> tl.tensor:
    return note.to(tl.pointer_type(tl.int32)) + _LISTED * BLOCKS


@jit
def _count(
    line: tl.tensor, mask: tl.tensor, note: tl.tensor, listed: tl.tensor, floor: tl.tensor,
    VOCABULARY: tl.constexpr, BLOCKS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """How many tokens of the listed blocks reach the floor."""
    count = tl.zeros((), tl.int32)
    for start in range(0, listed, TILE):
        at = start + tl.arange(0, TILE)
        blocks = tl.load(_the_list(note, BLOCKS) + at, at < listed, BLOCKS)
        values, tokens = _read(line, mask, blocks, VOCABULARY)
        count += tl.sum(_reach(values, tokens, floor).to(tl.int32))
    return count


@jit
def _weigh(
    line: tl.tensor, mask: tl.tensor, note: tl.tensor, listed: tl.tensor, floor: tl.tensor,
    best: tl.tensor, coldness: tl.tensor, VOCABULARY: tl.constexpr, BLOCKS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The mass of the tokens that reach the floor. It notes their weight in each listed block."""
    mass = tl.zeros((), tl.float32)
    for start in range(0, listed, TILE):
        at = start + tl.arange(0, TILE)
        blocks = tl.load(_the_list(note, BLOCKS) + at, at < listed, BLOCKS)
        maxima = tl.load(note + _BEST * BLOCKS + blocks, at < listed, 0.0)
        values, tokens = _read(line, mask, blocks, VOCABULARY)
        values = tl.where(_reach(values, tokens, floor), values, -_INFINITY)
        mass += tl.sum(tl.exp2((values - best) * _LOG2_E))
        weights = tl.sum(tl.exp2((values - maxima[:, None]) * coldness), 1)
        tl.store(note + _WEIGHT * BLOCKS + blocks, weights, at < listed)
    tl.debug_barrier()
    return mass


@jit
def _total(note: tl.tensor, maxima: tl.tensor, best: tl.tensor, BLOCKS: tl.constexpr) -> tl.tensor:
    """The sum of exp(logit - best) over a row."""
    blocks = tl.arange(0, maxima.shape[0])
    masses = tl.load(note + _MASS * BLOCKS + blocks, blocks < BLOCKS, 0.0)
    return tl.sum(masses * tl.exp2((maxima - best) * _LOG2_E), 0)


@jit
def _pick(weights: tl.tensor, fraction: tl.tensor) -> tl.tensor:
    """The weight in which this fraction of the total falls. Rounding never makes it a zero."""
    at = tl.arange(0, weights.shape[0])
    mass = tl.where(weights > 0, tl.cumsum(weights, 0), -1.0)
    return tl.min(tl.where(mass >= fraction * tl.max(mass, 0), at, weights.shape[0] - 1), 0)


@jit
def _source(
    record: tl.tensor, words: tl.tensor, logits: tl.tensor, VOCABULARY: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Where a record's logits are, and its mask."""
    return logits + tl.load(record + ROW).to(tl.int64) * VOCABULARY, words + tl.load(record + MASK)


@jit
def _read(
    line: tl.tensor, mask: tl.tensor, blocks: tl.tensor, VOCABULARY: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The logits and tokens of blocks. What the mask forbids is -inf, and a NaN is +inf."""
    tokens = blocks[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    values = tl.load(line + tokens, tokens < VOCABULARY, 0.0)
    word = blocks[:, None] * (BLOCK // 32) + tl.arange(0, BLOCK // 32)[None, :]
    bits = tl.load(mask + word, word * 32 < VOCABULARY, 0)[:, :, None]
    allowed = tl.reshape(bits & (1 << tl.arange(0, 32))[None, None, :], values.shape) != 0
    return tl.where(allowed, tl.where(values == values, values, _INFINITY), -_INFINITY), tokens


@jit
def _rank(value: tl.tensor, token: tl.tensor) -> tl.tensor:
    bits = tl.cast(value, tl.float32).to(tl.int32, bitcast=True)
    return _ordered(bits).to(tl.int64) << 32 | (_LAST - token)


@jit
def _reach(values: tl.tensor, tokens: tl.tensor, floor: tl.tensor) -> tl.tensor:
    """`_rank(values, tokens) >= floor`, in fewer registers."""
    least = _ordered((floor >> 32).to(tl.int32)).to(tl.float32, bitcast=True)
    return (values > least) | ((values == least) & (tokens <= _token(floor)))


@jit
def _ordered(bits: tl.tensor) -> tl.tensor:
    """A float's bits as an integer that sorts as the float does, or the reverse."""
    return tl.where(bits < 0, -(bits & _LAST), bits)


@jit
def _token(rank: tl.tensor) -> tl.tensor:
    return rank.to(tl.int32) ^ _LAST


@jit
def _float(word: tl.tensor) -> tl.tensor:
    return tl.load(word).to(tl.float32, bitcast=True)
