"""Sampling on the device, with the options of `engine/sampling.py` in the same order and meaning.

What a step is asked goes to the kernels of `draws.py` in rounds, and usually in one. A round is one
copy of a message, which is a table of records and the masks and lists that they point to, and one
replay of captured launches. The logits are only read: a row with a bias or a penalty is copied.
"""

import math
import struct
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from hashlib import blake2b

import numpy as np
from numpy.typing import NDArray

from slotwise.engine.backend import DRAWN, Answers, SamplingState, Scores, Scoring
from slotwise.kernels.cuda import draws
from slotwise.kernels.cuda.device import Array, Device, Launch

Words = NDArray[np.int32]

# In a round: the most records, and the most rows with a bias or a penalty.
_MOST_RECORDS, _MOST_COPIES = 1024, 32
# The most tokens that one call draws. Many may come from one row.
_MOST_DRAWS = 1 << 13
# When more calls than this have come since one, its answers are fetched, to free its host memory.
_MOST_IN_FLIGHT = 8
# The masks that stay on the device: every token, all but the suppressed, and without the ends too.
_FIXED_MASKS = 3
_ALL, _PERMITTED, _ENDLESS = range(_FIXED_MASKS)
# A record's words from SEED to COPY.
_SETTINGS = struct.Struct("<8sifffii")
# As good as any colder temperature, and its inverse is still finite in float32.
_COLDEST = 1e-30
_RECORD, _BLOCK, _PART = draws.RECORD.value, draws.BLOCK.value, draws.PART.value


def sampler_bytes(most_rows: int, vocabulary: int) -> int:
    """What a `DeviceSampler` allocates on the device."""
    return 4 * sum(map(math.prod, _shapes(most_rows, vocabulary)))


class DeviceSampler:
    def __init__(
        self,
        device: Device,
        logits: Array,
        last_tokens: Array,
        end_tokens: Iterable[int],
        suppressed: Iterable[int],
    ) -> None:
        self._device, self._logits, self._last_tokens = device, logits, last_tokens
        most_rows, self._vocabulary = logits.shape
        words, drawn, notes, copies = _shapes(most_rows, self._vocabulary)
        self._words = device.allocate(np.int32, *words)
        self._drawn = device.allocate(np.int32, *drawn)
        self._notes = device.allocate(np.float32, *notes)
        self._copies = device.allocate(np.float32, *copies)
        self._most_records, _, self._blocks = notes

        bits = np.zeros((_FIXED_MASKS, self._blocks * _BLOCK), np.bool_)
        bits[:, : self._vocabulary] = True
        bits[_PERMITTED:, list(suppressed)] = bits[_ENDLESS, list(end_tokens)] = False
        self._masks = np.packbits(bits, axis=1, bitorder="little").view(np.int32)
        device.write(self._words, self._masks)
        self._message = self._words[self._masks.size :]

        self._replay = cache(lambda *kind: device.capture(self._launches(*kind)))
        # Pinned arrays by their length: those that are free, and those of the call being made.
        self._spare: defaultdict[int, list[Words]] = defaultdict(list)
        self._borrowed: list[Words] = []
        self._recent: deque[Callable[[], Answers]] = deque()

    def launches(self) -> list[Launch]:
        """One of each variant that `ask` may launch."""
        return self._launches(1, False, True) + self._launches(1, True, False)[1:]

    def ask(
        self,
        rows: Sequence[int],
        slots: Words,
        states: Sequence[SamplingState],
        scorings: Sequence[Scoring],
    ) -> Callable[[], Answers]:
        """As `Step.ask`. Each token also goes to its slot of `last_tokens`, unless that is -1."""
        assert len(rows) == len(slots) == len(states) <= _MOST_DRAWS
        if len(self._recent) == _MOST_IN_FLIGHT:
            self._recent.popleft()()
        borrowed = self._borrowed = []
        done = 0
        while done < len(rows):
            part = slice(done, done + self._most_records)
            done += self._draw(rows[part], slots[part], states[part], done)
        tokens = self._fetch(self._drawn, len(rows))
        places = {row: index for index, row in enumerate(rows)} if scorings else {}
        results: list[tuple[Words, int]] = []
        while len(results) < len(scorings):
            results += self._score(scorings[len(results) :][: self._most_records], places)
        wait = self._device.mark()

        @cache
        def answers() -> Answers:
            wait()
            found = Answers(tokens.tolist(), [_scores(*result) for result in results])
            for array in borrowed:
                self._spare[len(array)].append(array)
            return found

        self._recent.append(answers)
        return answers

    def _draw(
        self, rows: Sequence[int], slots: Words, states: Sequence[SamplingState], first: int
    ) -> int:
        """Launches a round for as many of these as it has room for, and counts them."""
        count = len(rows)
        settings = b"".join([state.packed or self._pack(state) for state in states])
        table = np.empty((_padded(count), _RECORD), np.int32)
        records = table[:count]
        records[:, : draws.ROW.value] = np.frombuffer(settings, np.int32).reshape(count, -1)
        records[:, draws.ROW.value] = rows
        records[:, draws.INDEX.value] = np.arange(first, first + count)
        records[:, draws.SLOT.value] = slots
        records[:, draws.POSITION.value] = [len(state.output) for state in states]

        message = _Message(table, self._masks.size, self._words.shape[0])
        to_copy = (records[:, draws.COPY.value] >= 0).nonzero()[0].tolist()
        to_mask = [index for index, state in enumerate(states) if state.allowed is not None]
        masks: dict[int, int] = {}
        copies = 0
        for index in sorted({*to_copy, *to_mask}):
            state, record = states[index], records[index]
            if state.allowed is not None:
                if id(state.allowed) not in masks:
                    masks[id(state.allowed)] = message.add(self._mask(state.allowed))
                record[draws.MASK.value] = masks[id(state.allowed)]
            if record[draws.COPY.value] >= 0:
                edits = _edits(state, self._vocabulary)
                record[draws.FIRST.value] = message.add(edits.ravel())
                record[draws.COUNT.value], record[draws.COPY.value] = edits.shape[1], copies
                copies += 1
            if message.overflows or copies > self._copies.shape[0]:
                count = index
                break
        self._send(message, count, False, copies > 0)
        return count

    def _score(
        self, scorings: Sequence[Scoring], places: dict[int, int]
    ) -> list[tuple[Words, int]]:
        """Launches a round. For each that had room, where its results will be, and its `top`."""
        table = np.zeros((_padded(len(scorings)), _RECORD), np.int32)
        table[:, draws.MASK.value], table[:, draws.COPY.value] = _ALL * self._masks.shape[1], -1
        # The kernel writes its results over the lists.
        start = end = self._masks.size + table.size
        lists: list[int] = []
        fields = []
        for row, tokens, top in scorings:
            top = min(top, self._vocabulary)
            if end + len(tokens) + 2 * top > self._words.shape[0]:
                break
            lists += [-1 - places[row] if token == DRAWN else token for token in tokens]
            lists += [0] * (2 * top)
            fields.append((row, end, len(tokens), top))
            end = start + len(lists)
        columns = [draws.ROW.value, draws.FIRST.value, draws.COUNT.value, draws.TOP_K.value]
        table[: len(fields), columns] = fields
        message = _Message(table, self._masks.size, self._words.shape[0])
        message.add(np.array(lists, np.int32))
        self._send(message, len(fields), True, False)
        found = self._fetch(self._words[start:], len(lists))
        return [(found[at - start :][: count + 2 * top], top) for _, at, count, top in fields]

    def _send(self, message: "_Message", count: int, scores: bool, edits: bool) -> None:
        """Runs the kernels on the first `count` records."""
        assert count
        table = message.parts[0].reshape(-1, _RECORD)
        table[count:, draws.ROW.value] = -1
        staged = np.concatenate(message.parts, out=self._borrow(message.size))
        self._device.write(self._message, staged)
        self._replay(_padded(count), scores, edits)()

    def _launches(self, records: int, scores: bool, edits: bool) -> list[Launch]:
        inputs = self._message, self._words, self._logits
        copies, notes, drawn = self._copies, self._notes, self._drawn
        sizes = self._vocabulary, self._blocks, _padded(self._blocks)
        parts = self._blocks // _PART, records
        launches = [Launch(draws.edit, parts, (*inputs, copies, sizes[0]), 4, 1)] if edits else []
        launches.append(Launch(draws.survey, parts, (*inputs, copies, notes, *sizes[:2]), 4, 1))
        if scores:
            return [
                *launches,
                Launch(draws.score, (records,), (*inputs, notes, drawn, *sizes), 4, 1),
            ]
        arguments = *inputs, copies, notes, drawn, self._last_tokens, *sizes
        return [*launches, Launch(draws.draw, (records,), arguments, 8, 1)]

    def _pack(self, state: SamplingState) -> bytes:
        options = state.options
        top_k = options.top_k if options.top_k < self._vocabulary else 0
        penalized = options.frequency_penalty or options.presence_penalty or _repeats(state)
        state.packed = _SETTINGS.pack(
            # Changing it changes every seeded answer.
            blake2b(b"%d %d" % (state.seed, state.choice), digest_size=8).digest(),
            top_k if options.temperature else 1,
            options.top_p,
            math.log(options.min_p) if options.min_p else -math.inf,
            math.log2(math.e) / max(options.temperature, _COLDEST),
            (_ENDLESS if options.ignore_eos else _PERMITTED) * self._masks.shape[1],
            0 if penalized or options.logit_bias else -1,
        )
        return state.packed

    def _mask(self, allowed: bytes) -> Words:
        permitted: Words = self._masks[_PERMITTED]
        padded = allowed.ljust(permitted.nbytes, b"\0")
        return np.frombuffer(padded, np.int32, len(permitted)) & permitted

    def _fetch(self, source: Array, count: int) -> Words:
        """Where the first words of `source` will be, once the device gets this far."""
        target = self._borrow(count)
        if count:
            self._device.read(target, source)
        return target

    def _borrow(self, count: int) -> Words:
        """Pinned memory, until this call's answers have been read."""
        size = _padded(max(count, _MOST_RECORDS * _RECORD))
        spare = self._spare[size]
        self._borrowed.append(spare.pop() if spare else self._device.pinned(np.int32, size))
        return self._borrowed[-1][:count]


class _Message:
    """The words that a round copies to the device, from word `start` and up to `limit`."""

    def __init__(self, table: Words, start: int, limit: int) -> None:
        self.parts, self.size, self.overflows = [table.ravel()], table.size, False
        self._start, self._limit = start, limit

    def add(self, words: Words) -> int:
        """Where they will start on the device."""
        at = self._start + self.size
        if at + len(words) > self._limit:
            self.overflows = True
        else:
            self.parts.append(words)
            self.size += len(words)
        return at


def _shapes(most_rows: int, vocabulary: int) -> list[tuple[int, ...]]:
    """Of `words`, `drawn`, `notes` and `copies`."""
    records = min(_padded(most_rows), _MOST_RECORDS)
    blocks = -(-vocabulary // (_PART * _BLOCK)) * _PART
    # After the table there is room for a mask and an edit of every token, or for 129 masks.
    words = (_FIXED_MASKS + 1 + 4 * 32) * blocks * _BLOCK // 32 + records * _RECORD
    notes = records, draws.NOTES.value, blocks
    return [(words,), (_MOST_DRAWS,), notes, (min(most_rows, _MOST_COPIES), vocabulary)]


def _padded(count: int) -> int:
    """The next power of two."""
    return 1 << (count - 1).bit_length()


def _repeats(state: SamplingState) -> bool:
    return state.options.repeat_penalty != 1 and state.options.repeat_last_n != 0


def _edits(state: SamplingState, vocabulary: int) -> Words:
    """The four lists that `draws.edit` takes."""
    options = state.options
    bias = {token: value for token, value in options.logit_bias.items() if token < vocabulary}
    biased = np.fromiter(bias, np.int32)
    recent = used = biased[:0]
    if _repeats(state):
        start = 0 if options.repeat_last_n < 0 else -options.repeat_last_n
        tails = [np.asarray(part[start:], np.int32) for part in (state.prompt, state.output)]
        recent = np.concatenate(tails)[start:]
    if options.frequency_penalty or options.presence_penalty:
        used = np.asarray(state.output, np.int32)
    tokens, places = np.unique(np.concatenate([biased, recent, used]), return_inverse=True)
    first_used = len(biased) + len(recent)
    edits = np.zeros((4, len(tokens)), np.int32)
    biases, penalties, subtracted = edits[1:].view(np.float32)
    edits[0], penalties[:] = tokens, 1
    biases[places[: len(biased)]] = list(bias.values())
    penalties[places[len(biased) : first_used]] = options.repeat_penalty
    counts = np.bincount(places[first_used:], minlength=len(tokens))
    subtracted[:] = counts * options.frequency_penalty + (counts > 0) * options.presence_penalty
    return edits


def _scores(words: Words, top: int) -> Scores:
    count = len(words) - top
    return Scores(words[:count].view(np.float32).astype(np.float64), words[count:].tolist())
