"""Turns an input to embed, or a query and a document, into token ids that fit the window."""

from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache

from slotwise.engine.backend import EmbeddingLimits, PairFrame, Tokenizer, TooManyTokens
from slotwise.engine.core.sequence import common_length
from slotwise.engine.embeddings import EmbeddingInput
from slotwise_protocol.errors import SlotwiseError, refusal
from slotwise_protocol.messages import Accepted, Embed, Rerank
from slotwise_protocol.request import Text

# The documents of a request come one by one, each with the same query.
_CACHED_QUERIES = 8


def only_reranks(lack: str) -> SlotwiseError:
    return refusal("model", f"this is a reranker, which {lack}. Use /v1/rerank or model.rerank")


class InputEncoder:
    def __init__(self, tokenizer: Tokenizer, limits: EmbeddingLimits) -> None:
        self._tokenizer, self._limits = tokenizer, limits
        self._around = lru_cache(_CACHED_QUERIES)(self._around_document)

    def accept(self, question: Embed | Rerank) -> tuple[Accepted, EmbeddingInput]:
        window = min(question.window or self._limits.window, self._limits.window)
        if isinstance(question, Embed):
            ids, cut = self._single(question, window)
        else:
            ids, cut = self._pair(question, window)
        accepted = Accepted(question.id, ids, seed=0, window=window, keep=0, truncated_tokens=cut)
        unknown = 0 if self._tokenizer.unknown is None else ids.count(self._tokenizer.unknown)
        tokens = array("i", ids)
        return accepted, EmbeddingInput(question.id, tokens, cut, question.priority, unknown)

    def _single(self, embed: Embed, window: int) -> tuple[list[int], int]:
        """The ids, and how many were cut."""
        if self._limits.pair:
            raise only_reranks("gives no embeddings")
        too_long = "the input has {}. Shorten it, or set truncate."
        if isinstance(embed.prompt, Text):
            text = self._limits.default_prompt + embed.prompt.text
            with _tokenizing("input", window, too_long):
                ids = self._tokenizer.encode(text, True, None if embed.truncate else window)
            prefix, suffix = self._limits.prefix, self._limits.suffix
            ids = ids if ids[: len(prefix)] == prefix else prefix + ids
        else:
            ids, suffix = embed.prompt.ids, []
            self._tokenizer.check(ids, "input")
        count = len(ids) + len(suffix)
        if not count:
            raise refusal("input", "it is empty")
        if count > window and not embed.truncate:
            raise SlotwiseError.overflow("input", window, too_long.format(count))
        return ids[: window - len(suffix)] + suffix, max(0, count - window)

    def _pair(self, rerank: Rerank, window: int) -> tuple[list[int], int]:
        """Only the document is ever cut."""
        if not (pair := self._limits.pair):
            raise refusal("model", "this is no reranker, so it cannot score documents")
        before, after = self._around(rerank.query, window)
        too_long = "the query and the document have {}. Shorten them, or set truncate."
        limit = None if rerank.truncate or rerank.document_tokens else window
        with _tokenizing("input", window, too_long):
            if isinstance(pair, PairFrame):
                # As in transformers, a [SEP] that is typed here is the token.
                document = self._tokenizer.encode(rerank.document, limit=limit)
            else:
                # A token may span the edge of the template, so all is tokenized as one text.
                text = self._filled(pair, rerank.query, rerank.document)
                ids = self._tokenizer.encode(text, limit=limit)
                start = common_length(before, ids)
                end = len(ids) - common_length(after[::-1], ids[start:][::-1])
                before, document, after = ids[:start], ids[start:end], ids[end:]
        kept, room = document[: rerank.document_tokens], window - len(before) - len(after)
        if len(kept) > room and not rerank.truncate:
            count = len(before) + len(kept) + len(after)
            raise SlotwiseError.overflow("input", window, too_long.format(count))
        kept = kept[:room]
        return before + kept + after, len(document) - len(kept)

    def _around_document(self, query: str, window: int) -> tuple[list[int], list[int]]:
        """The tokens before every document of this query, and those after."""
        pair = self._limits.pair
        assert pair
        too_long = "the query takes {}, which leaves no room for a document. Shorten it."
        with _tokenizing("query", window, too_long):
            if isinstance(pair, PairFrame):
                # The first separator ends the query's token type, so a typed one stays text.
                ids = self._tokenizer.encode(self._tokenizer.escape(query), limit=window)
                before, after = pair.before + ids + pair.between, pair.after
            else:
                texts = (self._filled(part, query, "") for part in pair.split("{document}"))
                before, after = (self._tokenizer.encode(text, limit=window) for text in texts)
        if (count := len(before) + len(after)) >= window:
            raise SlotwiseError.overflow("query", window, too_long.format(count))
        return before, after

    def _filled(self, template: str, query: str, document: str) -> str:
        """Neither text is searched for placeholders, or may hold a control token."""
        query, document = map(self._tokenizer.escape, (query, document))
        parts = (part.replace("{query}", query) for part in template.split("{document}"))
        return document.join(parts)


@contextmanager
def _tokenizing(field: str, window: int, too_long: str) -> Iterator[None]:
    """Has the tokenizer's errors name the field. `too_long` has a place for a count."""
    try:
        yield
    except TooManyTokens as error:
        cause = too_long.format(f"at least {error.at_least}")
        raise SlotwiseError.overflow(field, window, cause) from None
    except SlotwiseError as error:
        raise error.renamed(field) from None
