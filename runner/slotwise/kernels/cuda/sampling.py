"""Sampling on the device, with the options of `engine/sampling.py` in the same order and meaning.

What a step is asked goes to the kernels of `draws.py` in rounds, and usually in one. A round is one
copy of a message, which is a table of records and the masks and lists that they point to, and one
replay of captured launches. It leaves the logits as it found them.
"""

import math
import struct
from array import array
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Sequence, Sized
from functools import cache
from hashlib import blake2b
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slotwise.engine.backend import DRAWN, Answers, SamplingState, Scores, Scoring
from slotwise.kernels.cuda import draws
from slotwise.kernels.cuda.device import Array, Device, Kernel, Launch

Words = NDArray[np.int32]
# Among a round's results: where a scoring's log-probabilities start, where its ids do, and the end.
_Span = tuple[int, int, int]

# In a round: the most records, and the words for each that their lists can count on.
_MOST_RECORDS, _LIST_WORDS = 1024, 1024
# The most tokens that one call draws. Many may come from one row.
_MOST_DRAWS = 1 << 13
# When more calls than this have come since one, its answers are fetched, to free its host memory.
_MOST_IN_FLIGHT = 8
# In words. Pinning memory is slow, so small messages share a size.
_LEAST_PINNED = 1 << 13
# The masks that stay on the device: every token, all but the suppressed, and without the ends too.
_FIXED_MASKS = 3
_ALL, _PERMITTED, _ENDLESS = range(_FIXED_MASKS)
# A record's words from SEED to its lists' lengths. Those that vary are filled in for each draw:
# here that of RECENT is the most that it may be, and that of USED is whether there is such a list.
_SETTINGS = struct.Struct("<8si6f4i")
_COUNT, _FIRST = draws.COUNT.value, draws.FIRST.value
_LENGTHS = slice(_COUNT, _FIRST)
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
        words, saved, drawn, notes = _shapes(most_rows, self._vocabulary)
        self._words = device.allocate(np.int32, *words)
        self._saved = device.allocate(np.float32, *saved)
        self._drawn = device.allocate(np.int32, *drawn)
        self._notes = device.allocate(np.float32, *notes)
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
        records = self._records(rows, slots, states)
        for turn, theirs in _turns(records, states):
            done = 0
            while done < len(turn):
                part = slice(done, done + self._most_records)
                done += self._draw(turn[part], theirs[part])
        tokens = self._fetch(self._drawn, len(rows))
        places = {row: index for index, row in enumerate(rows)} if scorings else {}
        rounds, done = [], 0
        while done < len(scorings):
            found, spans = self._score(scorings[done : done + self._most_records], places)
            rounds.append((found, spans))
            done += len(spans)
        wait = self._device.mark()

        @cache
        def answers() -> Answers:
            wait()
            found = Answers(tokens.tolist(), [each for one in rounds for each in _scores(*one)])
            for words in borrowed:
                self._spare[len(words)].append(words)
            return found

        self._recent.append(answers)
        return answers

    def _records(self, rows: Sequence[int], slots: Words, states: Sequence[SamplingState]) -> Words:
        size = _SETTINGS.size
        settings = b"".join([(state.packed or self._pack(state))[:size] for state in states])
        records = np.zeros((len(rows), _RECORD), np.int32)
        records[:, : size // 4] = np.frombuffer(settings, np.int32).reshape(-1, size // 4)
        records[:, draws.ROW.value] = rows
        records[:, draws.INDEX.value] = np.arange(len(rows))
        records[:, draws.SLOT.value] = slots
        records[:, draws.POSITION.value] = [len(state.output) for state in states]
        records[:, _COUNT + draws.USED.value] *= records[:, draws.POSITION.value]
        return records

    def _draw(self, records: Words, states: Sequence[SamplingState]) -> int:
        """Launches a round for as many of these as it has room for, and counts them."""
        message = _Message(len(records), self._masks.size)
        masks = {i: state.allowed for i, state in enumerate(states) if state.allowed is not None}
        edits = bool(np.count_nonzero(records[:, _LENGTHS]))
        if edits or masks:
            records = records[: self._fitting(records, states, masks, message.end)]
        if masked := [index for index in masks if index < len(records)]:
            distinct = {id(masks[index]): masks[index] for index in masked}
            firsts, _ = message.add([self._mask(allowed) for allowed in distinct.values()])
            first_of = dict(zip(distinct, firsts.tolist(), strict=True))
            records[masked, draws.MASK.value] = [first_of[id(masks[index])] for index in masked]
        for kind, make in enumerate((_biased, _recent, _used) if edits else ()):
            first, count = records[:, _FIRST + kind], records[:, _COUNT + kind]
            if len(having := count.nonzero()[0]):
                lists = [make(states[index], self._vocabulary) for index in having.tolist()]
                first[having], count[having] = message.add(lists)
        self._send(records, message, False, edits)
        return len(records)

    def _fitting(
        self, records: Words, states: Sequence[SamplingState], masks: dict[int, bytes], start: int
    ) -> int:
        """How many have room for their masks and lists, from word `start` on."""
        biased, recent, used = records[:, _LENGTHS].T
        if recent.any():
            recent = np.minimum(recent, [len(s.prompt) + len(s.output) for s in states])
        sizes = biased + np.minimum(recent, self._vocabulary)
        sizes += np.minimum(used, 2 * self._vocabulary)
        first_users = {id(allowed): index for index, allowed in reversed(masks.items())}
        sizes[list(first_users.values())] += self._masks.shape[1]
        return int(sizes.cumsum().searchsorted(self._words.shape[0] - start, "right"))

    def _score(
        self, scorings: Sequence[Scoring], places: dict[int, int]
    ) -> tuple[Words, list[_Span]]:
        """Launches a round. It gives the words that will hold results, for those that had room."""
        message = _Message(len(scorings), self._masks.size)
        start, room = message.end, self._words.shape[0] - message.end
        # The kernel writes its results over the lists.
        lists: list[int] = []
        fields: list[int] = []
        spans = []
        for row, tokens, top in scorings:
            at, count, top = len(lists), len(tokens), min(top, self._vocabulary)
            if at + count + 2 * top > room:
                break
            lists += [-1 - places[row] if token == DRAWN else token for token in tokens]
            lists += [0] * (2 * top)
            fields += row, start + at, count, top
            spans.append((at, at + count + top, len(lists)))
        records = np.zeros((len(spans), _RECORD), np.int32)
        records[:, draws.MASK.value] = _ALL * self._masks.shape[1]
        columns = [draws.ROW.value, _FIRST, _COUNT, draws.TOP_K.value]
        records[:, columns] = np.reshape(fields, (-1, 4))
        message.add([array("i", lists)])
        self._send(records, message, True, False)
        return self._fetch(self._words[start:], len(lists)), spans

    def _send(self, records: Words, message: "_Message", scores: bool, edits: bool) -> None:
        assert len(records)
        staged = self._borrow(message.end - self._masks.size)
        message.fill(staged, records)
        self._device.write(self._message, staged)
        self._replay(_padded(len(records)), scores, edits)()

    def _launches(self, records: int, scores: bool, edits: bool) -> list[Launch]:
        def each(kernel: Kernel, warps: int, *arguments: object) -> Launch:
            return Launch(kernel, (records,), (*inputs, *arguments), warps, 1)

        inputs, notes = (self._message, self._words, self._logits), self._notes
        sizes = self._vocabulary, self._blocks, _padded(self._blocks)
        parts = self._blocks // _PART, records
        survey = Launch(draws.survey, parts, (*inputs, notes, *sizes[:2]), 4, 1)
        if scores:
            return [survey, each(draws.score, 4, notes, self._drawn, *sizes)]
        plain = [survey, each(draws.draw, 8, notes, self._drawn, self._last_tokens, *sizes)]
        edit, restore = (each(k, 8, self._saved, sizes[0]) for k in (draws.edit, draws.restore))
        return [edit, *plain, restore] if edits else plain

    def _pack(self, state: SamplingState) -> bytes:
        """Its settings, and then its BIASED list."""
        options = state.options
        top_k = options.top_k if options.top_k < self._vocabulary else 0
        bias = {token: add for token, add in options.logit_bias.items() if token < self._vocabulary}
        last_n = options.repeat_last_n if options.repeat_penalty != 1 else 0
        settings = _SETTINGS.pack(
            # Changing it changes every seeded answer.
            blake2b(b"%d %d" % (state.seed, state.choice), digest_size=8).digest(),
            top_k if options.temperature else 1,
            options.top_p,
            math.log(options.min_p) if options.min_p else -math.inf,
            math.log2(math.e) / max(options.temperature, _COLDEST),
            options.repeat_penalty,
            options.frequency_penalty,
            options.presence_penalty,
            (_ENDLESS if options.ignore_eos else _PERMITTED) * self._masks.shape[1],
            2 * len(bias),
            last_n if 0 <= last_n < 2**31 else 2**31 - 1,
            bool(options.frequency_penalty or options.presence_penalty),
        )
        state.packed = settings + struct.pack(f"<{len(bias)}i{len(bias)}f", *bias, *bias.values())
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
        size = _padded(max(count, _LEAST_PINNED))
        spare = self._spare[size]
        self._borrowed.append(spare.pop() if spare else self._device.pinned(np.int32, size))
        return self._borrowed[-1][:count]


class _Message:
    """The words that a round copies to the device, from word `start`: a table, and then lists."""

    def __init__(self, most_records: int, start: int) -> None:
        self._table_size = _padded(most_records) * _RECORD
        self._lists: list[Any] = []
        self.end = start + self._table_size

    def add(self, lists: Sequence[Sized]) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        """Where each will start on the device, and its length."""
        lengths = np.fromiter(map(len, lists), np.intp, len(lists))
        ends = self.end + lengths.cumsum()
        self._lists += lists
        self.end = int(ends[-1])
        return ends - lengths, lengths

    def fill(self, staged: Words, records: Words) -> None:
        end, words = self._table_size, staged.data
        staged[: records.size], staged[records.size : end] = records.ravel(), -1
        # Joining them first would copy each twice.
        for each in self._lists:
            start, end = end, end + len(each)
            words[start:end] = each


def _shapes(most_rows: int, vocabulary: int) -> list[tuple[int, ...]]:
    """Of `words`, `saved`, `drawn` and `notes`."""
    records = min(_padded(most_rows), _MOST_RECORDS)
    blocks = -(-vocabulary // (_PART * _BLOCK)) * _PART
    # One record's lists take at most five words a token: two BIASED, one RECENT and two USED.
    words = ((_FIXED_MASKS + 1) * _BLOCK // 32 + 5 * _BLOCK) * blocks
    words += records * (_RECORD + _LIST_WORDS)
    return [(words,), (words,), (_MOST_DRAWS,), (records, draws.NOTES.value, blocks)]


def _padded(count: int) -> int:
    """The next power of two."""
    return 1 << (count - 1).bit_length()


def _turns(
    records: Words, states: Sequence[SamplingState]
) -> list[tuple[Words, Sequence[SamplingState]]]:
    """Groups them, so that a record that edits a row has it to itself within its group."""
    rows = records[:, draws.ROW.value]
    if not np.count_nonzero(records[:, _LENGTHS]) or np.bincount(rows).max() == 1:
        return [(records, states)]
    edited = records[:, _LENGTHS].any(1)
    turns = defaultdict(list, {0: np.flatnonzero(~edited).tolist()})
    taken = Counter(set(rows[~edited].tolist()))
    for index, row in zip(np.flatnonzero(edited).tolist(), rows[edited].tolist(), strict=True):
        turns[taken[row]].append(index)
        taken[row] += 1
    return [(records[turn], [states[index] for index in turn]) for turn in turns.values()]


def _biased(state: SamplingState, vocabulary: int) -> Sized:
    return array("i", state.packed[_SETTINGS.size :])


def _recent(state: SamplingState, vocabulary: int) -> Sized:
    """At most a word for each token of the vocabulary."""
    last_n, prompt, output = state.options.repeat_last_n, state.prompt, state.output
    if 0 < last_n <= len(output):
        tokens = _buffer(output[-last_n:])
    else:
        tokens = _buffer(prompt[len(output) - last_n :] if last_n > 0 else prompt) + _buffer(output)
    return tokens if len(tokens) <= vocabulary else np.unique(tokens)


def _used(state: SamplingState, vocabulary: int) -> Sized:
    """At most two words for each token of the vocabulary."""
    if len(state.output) <= 2 * vocabulary:
        return _buffer(state.output)
    tokens, uses = np.unique(state.output, return_counts=True)
    return np.stack([tokens, -uses], 1, dtype=np.int32).ravel()


def _buffer(tokens: Sequence[int]) -> "array[int]":
    return tokens if isinstance(tokens, array) else array("i", tokens)


def _scores(words: Words, spans: list[_Span]) -> list[Scores]:
    logprobs, ids = words.view(np.float32).astype(np.float64), words.tolist()
    return [Scores(logprobs[start:middle], ids[middle:end]) for start, middle, end in spans]
