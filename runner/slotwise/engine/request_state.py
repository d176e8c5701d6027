"""A request inside the engine: its sequences, and the text that their tokens make."""

from array import array
from functools import partial

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from slotwise.engine.constraints import Rules
from slotwise.engine.core.sequence import Request, Sequence
from slotwise.engine.draws import Row
from slotwise.engine.label_search import Label, Search
from slotwise.engine.labels import Labels
from slotwise.engine.parser import PlainReader, Reader, Words
from slotwise.engine.sampling import Sampler
from slotwise.engine.scores import score
from slotwise.llama.tokenizer import Tokenizer
from slotwise.text.calls import call_id
from slotwise_protocol.errors import ErrorCode, SlotwiseError
from slotwise_protocol.messages import Accepted, Candidate, Delta, Score, Scored, Submit
from slotwise_protocol.request import OneOf


class Generation:
    def __init__(
        self, submit: Submit, accepted: Accepted, tokenizer: Tokenizer, rules: Rules | None = None
    ) -> None:
        self.id = submit.id
        self.started = False
        # The rules are shared, and each request's own copy of the schema is let go.
        self._options = options = replace(submit.options, constraint=None)
        self._rules = rules
        self._labels = rules.labels if rules else None
        constraint = submit.options.constraint
        self._likeliest = options.top_k == 1 or (
            isinstance(constraint, OneOf) and constraint.likeliest
        )
        self._shared_search: Search | None = None
        self._seed = accepted.seed
        self._tokenizer = tokenizer
        request = Request(
            id=submit.id,
            prompt=array("i", accepted.prompt),
            window=accepted.window,
            max_tokens=options.max_tokens,
            shift=options.shift,
            keep=accepted.keep,
            priority=options.priority,
            salt=options.cache_salt,
            scores_from=None if options.prompt_logprobs is None or any(submit.resume) else 0,
            probes=self._labels is not None,
        )
        self.wants_scores = options.logprobs is not None
        self.guided = rules is not None
        self._prompt = request.prompt
        self.unfinished: dict[Sequence, PlainReader | None] = {
            Sequence(request, choice): None for choice in range(options.n)
        }
        for sequence, tokens in zip(list(self.unfinished), submit.resume, strict=False):
            self._replay(sequence, tokens)

    def row(self, sequence: Sequence) -> Row:
        reader = self._reader(sequence)
        options = self._options if reader.may_end else replace(self._options, ignore_eos=True)
        allowed = reader.guide.allowed() if reader.guide else None
        if self._labels and allowed and reader.choosing:
            allowed = self._labels.in_mask(allowed, allowed=False)
        return Row(options, self._seed, sequence.choice, self._prompt, sequence.output, allowed)

    def forced(self, sequence: Sequence) -> int | None:
        """The token that sampling would be sure to give next, if its logits are not wanted."""
        reader = self._reader(sequence)
        if not reader.guide or reader.choosing or self.wants_scores:
            return None
        return reader.guide.only_token()

    def search(
        self, sequence: Sequence, logits: NDArray[np.float32], sampler: Sampler
    ) -> Search | None:
        """The search for its label, if that is what these logits begin."""
        labels, reader = self._labels, self._reader(sequence)
        if not labels or not reader.choosing:
            return None
        if reader.guide:
            # It may think or call a tool instead, and a draw of the first token says which.
            allowed = labels.in_mask(reader.guide.allowed(), allowed=True)
            row = self.row(sequence)._replace(allowed=allowed)
            if sampler.sample(logits[None].copy(), [row])[0] not in labels.first_tokens:
                return None
        if self._shared_search and not sequence.output:
            return self._shared_search
        options = replace(self._options, temperature=0) if self._likeliest else self._options
        room = sequence.request.window - len(sequence.tokens)
        search = Search(labels, options, self._seed, labels.endings(self._prompt), room)
        if not sequence.output:
            self._shared_search = search
        return search

    def conclude(self, sequence: Sequence, label: Label) -> Delta:
        """A label leaves in one delta, so a replay never meets a part of one."""
        count = sequence.conclude(label.tokens)
        text, tokens = label.text, label.tokens[:count]
        if count < len(label.tokens):
            text = b"".join(label.pieces[:count]).decode(errors="ignore")
        delta = self.delta(sequence, Words(text), None)
        return replace(delta, tokens=tokens, scores=label.scores[:count])

    def opening(self) -> list[Scored]:
        """Nothing comes before a prompt's first token, so its score says only its text."""
        if self._options.prompt_logprobs is None:
            return []
        first = Candidate(self._prompt[0], self._tokenizer.shown(self._prompt[0]), 0.0)
        return [Scored(self.id, 0, [Score(first, [])])]

    def score(self, logits: NDArray[np.float32], token: int) -> Score:
        return score(self._tokenizer, logits, token, self._options.logprobs or 0)

    def scored(self, position: int, logits: NDArray[np.float32]) -> Scored:
        """The logits of the prompt from `position` on score the tokens that follow them."""
        top, following = self._options.prompt_logprobs or 0, self._prompt[position + 1 :]
        scores = [
            score(self._tokenizer, *pair, top) for pair in zip(logits, following, strict=False)
        ]
        return Scored(self.id, position + 1, scores)

    def read(self, sequence: Sequence, token: int) -> tuple[Words, bool]:
        """What a token releases, and whether the answer stops there. Its grammar may raise."""
        reader = self._reader(sequence)
        if reader.guide:
            reader.guide.take(token)
        if token in self._tokenizer.end_tokens:
            return Words(), True
        return reader.push(token), reader.stopped

    def delta(self, sequence: Sequence, words: Words, score: Score | None) -> Delta:
        """Reports the token that the sequence has just taken."""
        reason, shifts = sequence.finish_reason, 0
        if reason:
            reader, shifts = self._reader(sequence), sequence.shifts
            del self.unfinished[sequence]
            words = reader.flush(words)
            reason = "tool_calls" if reason == "stop" and reader.calls else reason
        text, reasoning, calls = words
        tokens, scores = [sequence.output[-1]], [score] if score else []
        return Delta(
            self.id, sequence.choice, text, tokens, reason, shifts, scores, reasoning, list(calls)
        )

    def _reader(self, sequence: Sequence) -> PlainReader:
        """Made at the first token, so that a request that waits holds no matcher."""
        if reader := self.unfinished[sequence]:
            return reader
        stop, stop_token_ids = self._options.stop, self._options.stop_token_ids
        if self._rules:
            # The prompt's length keeps ids apart in a chat whose turns all have one seed.
            ids = partial(call_id, self._seed, len(self._prompt), sequence.choice)
            reader = Reader(self._tokenizer, stop, self._rules, ids, stop_token_ids)
        else:
            reader = PlainReader(self._tokenizer, stop, stop_token_ids)
        self.unfinished[sequence] = reader
        return reader

    def _begins_label(self, labels: Labels, sequence: Sequence, token: int) -> bool:
        reader = self._reader(sequence)
        return reader.choosing and (not reader.guide or token in labels.first_tokens)

    def _replay(self, sequence: Sequence, tokens: list[int]) -> None:
        """Rebuilds the state that these tokens left. Their text has been sent already."""
        for token in tokens:
            if sequence.finish_reason:
                raise SlotwiseError(
                    ErrorCode.INVALID_REQUEST, "resume goes on past the end of an answer", "resume"
                )
            if self._labels and self._begins_label(self._labels, sequence, token):
                del self.unfinished[sequence]
                return
            sequence.append(token, stops=self.read(sequence, token)[1])
        if sequence.finish_reason:
            del self.unfinished[sequence]
