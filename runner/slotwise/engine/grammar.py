"""Grammars through llguidance: which tokens may come next."""

import os
import threading
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, lru_cache
from weakref import WeakValueDictionary, finalize

import numpy as np
from llguidance import LLExecutor, LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from llguidance.numpy import fill_next_token_bitmask_par

from slotwise.engine.backend import Tokenizer
from slotwise.engine.threads import deep_thread
from slotwise_protocol.errors import ErrorCode, SlotwiseError

# Enough for a schema at its limits: each optional property or alternative is a few items in a row.
_LIMITS = LLParserLimits(verbose_errors=False, max_items_in_row=50_000)
# Between two requests for a grammar, so that none can keep the step thread compiling.
MAX_RENEWALS = 3
# A compiled grammar takes about 60 times its source, and at least as much as this source.
_LEAST_SOURCE_BYTES = 2 << 10
# Longer text may need more stack than the step thread has.
_MAX_TOKENIZED_BYTES = 256
# llguidance keeps a token that starts with this byte out of every grammar.
_NO_TEXT = b"\xff"
# Fewer masks than this are not worth waking threads for.
_PARALLEL_MASKS = 8
# A bound is near once it rules out this share of the tokens: those of over 12 letters or so.
_NEAR_BOUND = 0.02
_OPENERS = b"[", b" [", b"{", b" {"


class GrammarCompiler:
    """Compiles grammars for one vocabulary. That needs the deep stack of an intake thread."""

    def __init__(self, tokenizer: Tokenizer, tags: frozenset[int]) -> None:
        """A grammar reads the control tokens in `tags` as their text, and allows no others."""
        if not tokenizer.end_tokens:
            raise SlotwiseError(ErrorCode.BAD_MODEL, "this model has no token that ends an answer")
        self._tokenizer = tokenizer
        self._tags = tags
        self._never = tokenizer.end_tokens.union(tokenizer.suppressed)
        self._held: WeakValueDictionary[str, Grammar] = WeakValueDictionary()
        self._lock = threading.RLock()
        # Of all the grammars that a request or a cache holds.
        self.source_bytes = 0
        vocabulary = _Vocabulary(self, tokenizer)
        self._vocabulary = LLTokenizer(
            TokenizerWrapper(vocabulary), eos_token=sorted(tokenizer.end_tokens)
        )
        self.mask_words = -(-tokenizer.size // 32)
        self.openers = _Openers(vocabulary.tokens)

    def grammar(self, source: str) -> "Grammar":
        """It is compiled once for as long as anyone holds it."""
        if (grammar := self._held.get(source)) is None:
            grammar = self._held[source] = Grammar(self, source)
            self._count(size := max(len(source), _LEAST_SOURCE_BYTES))
            finalize(grammar, self._count, -size)
        return grammar

    def compile(self, source: str) -> LLMatcher:
        return LLMatcher(self._vocabulary, source, log_level=0, limits=_LIMITS)

    def _count(self, source_bytes: int) -> None:
        with self._lock:
            self.source_bytes += source_bytes

    def spelling(self, token: int) -> bytes:
        read = self._tokenizer.shown if token in self._tags else self._tokenizer.piece
        return (token not in self._never and read(token)) or _NO_TEXT + b"<%d>" % token

    def greedy_tokens(self, text: bytes) -> list[int]:
        return self._vocabulary.greedy_tokenize(text.decode(errors="ignore"))

    def usual_tokens(self, text: bytes) -> list[int]:
        """Where a grammar leaves no choice, the model gets the tokens that it was trained on."""
        if len(text) <= _MAX_TOKENIZED_BYTES:
            with suppress(SlotwiseError):
                tokens = self._tokenizer.encode(text.decode(errors="ignore"))
                # A tokenizer may add a space, or find a control token.
                if b"".join(map(self.spelling, tokens)) == text:
                    return tokens
        return self.greedy_tokens(text)


class _Vocabulary:
    """What llguidance's wrapper asks of a tokenizer."""

    bos_token_id = None

    def __init__(self, grammars: GrammarCompiler, tokenizer: Tokenizer) -> None:
        self.eos_token_id = min(tokenizer.end_tokens)
        self.tokens = list(map(grammars.spelling, range(tokenizer.size)))
        self._encode = lru_cache(4096)(grammars.usual_tokens)

    def __call__(self, text: str) -> list[int]:
        # The wrapper first tries bytes, and sends strings once that has failed.
        return self._encode(text.encode())


class _Openers:
    """Keeps a model from a lone bracket where only a line break would make it the usual token.

    A model that indents its JSON writes ` [` and then a line break, which our JSON lacks. It has
    hardly seen `"` there, as ` ["` is one token, so it would close the list empty. Without the lone
    bracket it chooses between ` ["` and ` []`, and every text can still be written.
    """

    def __init__(self, spellings: Sequence[bytes]) -> None:
        tokens = {spelling: token for token, spelling in enumerate(spellings)}
        first_bytes = np.array([spelling[0] for spelling in spellings], np.uint8)
        self._letter = tokens.get(b"z")
        # For each bracket, a mask of the tokens whose first byte cannot share a token with it.
        self._apart: dict[int, int] = {}
        for opener in filter(tokens.__contains__, _OPENERS):
            apart = np.array([opener + bytes([byte]) not in tokens for byte in range(256)])
            bits = np.packbits(apart[first_bytes], bitorder="little")
            self._apart[tokens[opener]] = int.from_bytes(bits.tobytes(), "little")

    def needless(self, matcher: LLMatcher, mask: bytes) -> list[int]:
        # In free text a bracket is always needed, and asking would double the work of each token.
        if self._letter is None or _allows(mask, self._letter):
            return []
        found = []
        for token, apart in self._apart.items():
            if _allows(mask, token):
                (trial := matcher.deep_copy()).consume_token(token)
                if not int.from_bytes(trial.compute_bitmask(), "little") & apart:
                    found.append(token)
        return found


@dataclass(slots=True)
class _Compiled:
    """Copies of a matcher share one lexer. An answer that exceeds its limits breaks it for all."""

    matcher: LLMatcher
    users: int = 0
    broken: bool = False

    def fault(self) -> str:
        trial = self.matcher.deep_copy()
        trial.compute_bitmask()
        return trial.get_error()


class Grammar:
    def __init__(self, grammars: GrammarCompiler, source: str) -> None:
        self.grammars = grammars
        self._source = source
        self._compiled = _Compiled(grammars.compile(source))
        self._renewals = 0
        # Why it cannot be used, if it cannot.
        self.fault = self._compiled.fault()

    def refresh(self) -> None:
        """Intake calls this for each request, which then finds a lexer that works."""
        self._renewals = 0
        if self._compiled.broken:
            self._compiled = _Compiled(self.grammars.compile(self._source))

    def start(self) -> "_Position":
        compiled = self._compiled
        compiled.users += 1
        return _Position(self, compiled, compiled.matcher.deep_copy())

    def mended(self, failed: "_Position") -> "_Position | None":
        """A new start for an answer whose lexer another answer may have broken."""
        failed.compiled.broken = bool(failed.compiled.fault())
        if not failed.compiled.broken or failed.compiled.users == 1:
            return None
        if self._compiled.broken:
            if self._renewals >= MAX_RENEWALS:
                return None
            self._renewals += 1
            self._compiled = _Compiled(deep_thread(self.grammars.compile, self._source).result())
        return self.start()


@dataclass(slots=True)
class _Position:
    """Where one answer stands in one grammar."""

    grammar: Grammar
    compiled: _Compiled
    matcher: LLMatcher
    # The next mask, if `prepare_masks` has made it.
    mask: bytes = b""


class GrammarMatcher:
    """Follows a stretch of one answer through any of a few grammars."""

    def __init__(
        self, grammars: Sequence[Grammar], unbounded: Mapping[Grammar, Grammar] | None = None
    ) -> None:
        """With `unbounded`, it can tell where a bound on a string binds."""
        self._grammars = grammars[0].grammars
        self._free: GrammarMatcher | None = None
        if unbounded and any(each in unbounded for each in grammars):
            self._free = GrammarMatcher([unbounded.get(each, each) for each in grammars])
        # How many tokens were allowed when no bound was last seen to bind.
        self._free_count = 0
        self._positions = [grammar.start() for grammar in grammars]
        self._tokens: list[int] = []
        self._fault = ""
        self._mask = b""
        # Tokens that it allows only where nothing else fits.
        self.avoided: Collection[int] = ()

    @property
    def done(self) -> bool:
        """At a bound it is not: one more step tells whether the model would have gone on."""
        stopped = all(each.matcher.is_stopped() for each in self._positions)
        return stopped and self.beyond_bound() is None

    def beyond_bound(self) -> bytes | None:
        """The mask without bounds, if one is near. Inside a string it costs a count of bits."""
        if not (free := self._free):
            return None
        count = _count(self.allowed())
        # A run of forced tokens leaves a count of 1, and no bound lies inside such a run.
        if abs(count - self._free_count) <= _NEAR_BOUND * count:
            return None
        try:
            for token in self._tokens[len(free._tokens) :]:
                free.take(token)
        except SlotwiseError:  # it met a limit on work, which must not fail the answer
            self._free = None
            return None
        free.avoided = self.avoided
        if count < (1 - _NEAR_BOUND) * _count(free.allowed()):
            self._free_count = 0
            return free.allowed()
        self._free_count = count
        return None

    def was_bound(self, likeliest: Sequence[int]) -> bool:
        """Whether the model's choice among these, the best first, is ruled out only by a bound."""
        free = self.beyond_bound()
        wanted = next((token for token in likeliest if free and _allows(free, token)), None)
        return wanted is not None and not _allows(self.allowed(), wanted)

    def ignore_bounds(self) -> None:
        self._free = None

    def begin_with(self, text: bytes) -> bool:
        """Takes the bytes that came in the same token as a tag, if they fit."""
        tokens = self._grammars.greedy_tokens(text)
        whole = b"".join(map(self._grammars.spelling, tokens)) == text
        if not whole or all(
            each.matcher.validate_tokens(tokens) < len(tokens) for each in self._positions
        ):
            return False
        for token in tokens:
            self.take(token)
        return True

    def allowed(self) -> bytes:
        """A bit for each token. After a fault it is meaningless, and `take` will raise."""
        self._mask = self._mask or _without(self._computed_mask(), self.avoided)
        return self._mask

    def unmasked(self) -> list[_Position]:
        return [] if self._mask else self._positions

    def only_token(self) -> int | None:
        mask = np.frombuffer(self.allowed(), np.uint8)
        if np.count_nonzero(mask) != 1 or self.beyond_bound():
            return None
        at = int(mask.argmax())
        byte = int(mask[at])
        return 8 * at + byte.bit_length() - 1 if byte.bit_count() == 1 else None

    def _computed_mask(self) -> bytes:
        masks = []
        for position in self._positions:
            mask, position.mask = position.mask or position.matcher.compute_bitmask(), b""
            while position.matcher.is_error() and self._mend(position):
                mask = position.matcher.compute_bitmask()
            self._fault = self._fault or position.matcher.get_error()
            masks.append(_without(mask, self._grammars.openers.needless(position.matcher, mask)))
        if len(masks) == 1:
            return masks[0]
        union = 0
        for mask in masks:
            union |= int.from_bytes(mask)
        return union.to_bytes(len(masks[0]))

    def take(self, token: int) -> None:
        alive = [each for each in self._positions if each.matcher.consume_token(token)]
        if not alive and not self._fault:
            mended = filter(self._mend, self._positions)
            alive = [each for each in mended if each.matcher.consume_token(token)]
        if self._fault or not alive:
            fault = self._fault or self._positions[0].matcher.get_error()
            cause = fault.partition("\n")[0]
            raise SlotwiseError.refusal("constraint", f"the grammar could not go on: {cause}")
        self._positions, self._mask = alive, b""
        self._tokens.append(token)

    def _mend(self, position: _Position) -> bool:
        if fresh := position.grammar.mended(position):
            position.compiled, position.matcher = fresh.compiled, fresh.matcher
            position.matcher.consume_tokens(self._tokens)
        return fresh is not None


def prepare_masks(matchers: Sequence[GrammarMatcher]) -> None:
    """Makes their next masks without the GIL, and those of different grammars in parallel."""
    waiting = [matcher for matcher in matchers if matcher.unmasked()]
    if len(waiting) < _PARALLEL_MASKS:
        return
    positions = [position for matcher in waiting for position in matcher.unmasked()]
    masks = np.empty((len(positions), positions[0].grammar.grammars.mask_words), np.int32)
    rows = [(position.matcher, row) for row, position in enumerate(positions)]
    fill_next_token_bitmask_par(_executor(), rows, masks)
    for position, mask in zip(positions, masks, strict=True):
        position.mask = mask.tobytes()
    for matcher in waiting:
        matcher.allowed()


@cache
def _executor() -> LLExecutor:
    # Its threads tokenize forced text, so they need the stack that the step thread has.
    os.environ.setdefault("RUST_MIN_STACK", str(8 << 20))
    return LLExecutor()


class Dictation:
    """Stands in for a matcher where exactly these tokens must come."""

    done = False

    def __init__(self, tokens: Sequence[int], vocabulary: int) -> None:
        # Those that are yet to come.
        self.tokens = list(tokens)
        self._mask_bytes = -(-vocabulary // 8)

    def allowed(self) -> bytes:
        return (1 << self.tokens[0]).to_bytes(self._mask_bytes, "little")

    def only_token(self) -> int:
        return self.tokens[0]

    def take(self, token: int) -> None:
        # Only a replay can differ, in a window that leaves less room for thinking than the first.
        if token != self.tokens.pop(0):
            cause = "the model was restarted, and cannot go on with this answer. Send it again"
            raise SlotwiseError(ErrorCode.UNAVAILABLE, cause)


def _count(mask: bytes) -> int:
    return int(np.bitwise_count(np.frombuffer(mask, np.uint32)).sum())


def _allows(mask: bytes, token: int) -> bool:
    return bool(mask[token // 8] >> token % 8 & 1)


def _without(mask: bytes, tokens: Collection[int]) -> bytes:
    if not tokens:
        return mask
    bits = bytearray(mask)
    for token in tokens:
        bits[token // 8] &= ~(1 << token % 8)
    return bytes(bits) if np.count_nonzero(np.frombuffer(bits, np.uint8)) else mask
