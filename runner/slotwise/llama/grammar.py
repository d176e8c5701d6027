"""Grammars through llguidance: which tokens may come next."""

import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import lru_cache

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper, regex_to_lark

from slotwise.llama.tokenizer import Tokenizer
from slotwise_protocol.errors import ErrorCode, SlotwiseError

CACHED_GRAMMARS = 64
_LIMITS = LLParserLimits(verbose_errors=False)
# llguidance recurses along a chain of references, and a cache miss may fall on any thread.
_STACK_BYTES = 512 << 20
# Longer text may need more stack than the step thread has.
_MAX_TOKENIZED_BYTES = 256
# llguidance keeps a token that starts with this byte out of every grammar.
_NO_TEXT = b"\xff"


def regex_rule(pattern: str) -> str:
    return f"/{regex_to_lark(pattern, 'd')}/"


class Grammars:
    """A grammar is known by its source, which is all that a waiting request holds of it."""

    def __init__(self, tokenizer: Tokenizer, tags: frozenset[int]) -> None:
        """A grammar reads the control tokens in `tags` as their text, and allows no others."""
        if not tokenizer.end_tokens:
            raise SlotwiseError(ErrorCode.BAD_MODEL, "this model has no token that ends an answer")
        self._tokenizer = tokenizer
        self._tags = tags
        self._never = tokenizer.end_tokens.union(tokenizer.suppressed)
        self._compiler = _deep_thread()
        self.cached = lru_cache(CACHED_GRAMMARS)(self.compile)
        self._vocabulary = LLTokenizer(
            TokenizerWrapper(_Vocabulary(self, tokenizer)), eos_token=sorted(tokenizer.end_tokens)
        )

    def compile(self, source: str) -> LLMatcher:
        return self._compiler.submit(
            LLMatcher, self._vocabulary, source, log_level=0, limits=_LIMITS
        ).result()

    def fault(self, source: str, keep: bool = True) -> str:
        """Why a grammar cannot be used, if it cannot."""
        matcher = self.cached(source).deep_copy() if keep else self.compile(source)
        matcher.compute_bitmask()
        if matcher.is_error() and keep:
            # Another request may have worn the cached one out.
            self.cached.cache_clear()
            return self.fault(source, keep=False)
        return matcher.get_error()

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


def _deep_thread() -> ThreadPoolExecutor:
    usual = threading.stack_size(_STACK_BYTES)
    pool = ThreadPoolExecutor(1, "grammars")
    # The thread starts with its first job.
    pool.submit(int)
    threading.stack_size(usual)
    return pool


class _Vocabulary:
    """What llguidance's wrapper asks of a tokenizer."""

    bos_token_id = None

    def __init__(self, grammars: Grammars, tokenizer: Tokenizer) -> None:
        self.eos_token_id = min(tokenizer.end_tokens)
        self.tokens = list(map(grammars.spelling, range(tokenizer.size)))
        self._encode = lru_cache(4096)(grammars.usual_tokens)

    def __call__(self, text: str) -> list[int]:
        # The wrapper first tries bytes, and sends strings once that has failed.
        return self._encode(text.encode())


class Guide:
    """Follows a stretch of one answer through any of a few grammars."""

    def __init__(self, grammars: Grammars, sources: Sequence[str]) -> None:
        self._grammars = grammars
        self._matchers = {source: grammars.cached(source).deep_copy() for source in sources}
        self._tokens: list[int] = []
        self._fault = ""
        self._mask = b""

    @property
    def done(self) -> bool:
        return all(matcher.is_stopped() for matcher in self._matchers.values())

    def begin_with(self, text: bytes) -> bool:
        """Takes the bytes that came in the same token as a tag, if they fit."""
        tokens = self._grammars.greedy_tokens(text)
        whole = b"".join(map(self._grammars.spelling, tokens)) == text
        if not whole or all(
            m.validate_tokens(tokens) < len(tokens) for m in self._matchers.values()
        ):
            return False
        for token in tokens:
            self.take(token)
        return True

    def allowed(self) -> bytes:
        """A bit for each token. After a fault it is meaningless, and `take` will raise."""
        self._mask = self._mask or self._computed_mask()
        return self._mask

    def only_token(self) -> int | None:
        mask = self.allowed()
        if mask.count(0) != len(mask) - 1:
            return None
        at = len(mask.rstrip(b"\0")) - 1
        return 8 * at + mask[at].bit_length() - 1 if mask[at].bit_count() == 1 else None

    def _computed_mask(self) -> bytes:
        masks = []
        for source, matcher in self._matchers.items():
            mask = matcher.compute_bitmask()
            if matcher.is_error():
                matcher = self._renewed(source)
                mask = matcher.compute_bitmask()
                self._fault = self._fault or matcher.get_error()
            masks.append(mask)
        if len(masks) == 1:
            return masks[0]
        union = 0
        for mask in masks:
            union |= int.from_bytes(mask)
        return union.to_bytes(len(masks[0]))

    def take(self, token: int) -> None:
        alive = {s: m for s, m in self._matchers.items() if m.consume_token(token)}
        if not alive and not self._fault:
            alive = {s: m for s in self._matchers if (m := self._renewed(s)).consume_token(token)}
        if self._fault or not alive:
            fault = self._fault or next(iter(self._matchers.values())).get_error()
            cause = fault.partition("\n")[0]
            raise SlotwiseError.refusal("constraint", f"the grammar could not go on: {cause}")
        self._matchers, self._mask = alive, b""
        self._tokens.append(token)

    def _renewed(self, source: str) -> LLMatcher:
        """Copies of a matcher share one lexer, and its limits. This one has a lexer of its own."""
        self._grammars.cached.cache_clear()
        self._matchers[source] = matcher = self._grammars.compile(source)
        matcher.consume_tokens(self._tokens)
        return matcher
