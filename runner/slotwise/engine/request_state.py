"""A request inside the engine: its sequences, and the text that their tokens make."""

from array import array
from functools import partial

from msgspec.structs import replace

from slotwise.engine.backend import SamplingState, StepOutput, Tokenizer
from slotwise.engine.constraints import OutputRules
from slotwise.engine.core.sequence import Request, Sequence
from slotwise.engine.labels import Label, Labels, LabelSearch, candidates
from slotwise.engine.loop_policy import loop_tokens
from slotwise.engine.parser import ParsedDelta, TextParser, output_parser
from slotwise.text.calls import call_id
from slotwise_protocol.errors import ErrorCode, SlotwiseError
from slotwise_protocol.messages import Accepted, Candidate, Delta, Score, Scored, Submit
from slotwise_protocol.request import OneOf


class RequestState:
    def __init__(
        self,
        submit: Submit,
        accepted: Accepted,
        tokenizer: Tokenizer,
        rules: OutputRules | None = None,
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
        self._shared_search: LabelSearch | None = None
        self._seed = accepted.seed
        self._tokenizer = tokenizer
        request = Request(
            id=submit.id,
            prompt=array("i", accepted.prompt),
            window=accepted.window,
            max_tokens=options.max_tokens,
            loop_tokens=loop_tokens(submit.options, accepted),
            shift=options.shift,
            keep=accepted.keep,
            priority=options.priority,
            salt=options.cache_salt,
            scores_from=None if options.prompt_logprobs is None or any(submit.resume) else 0,
            probes=self._labels is not None,
        )
        self.wants_scores = options.logprobs is not None
        self.constrained = rules is not None
        self._prompt = request.prompt
        self.unfinished: dict[Sequence, TextParser | None] = {
            Sequence(request, choice): None for choice in range(options.n)
        }
        for sequence, tokens in zip(list(self.unfinished), submit.resume, strict=False):
            self._replay(sequence, tokens)

    def sampling(self, sequence: Sequence) -> SamplingState:
        parser = self._parser(sequence)
        options = self._options if parser.may_end else replace(self._options, ignore_eos=True)
        allowed = parser.matcher.allowed() if parser.matcher else None
        if self._labels and allowed and parser.choosing:
            allowed = self._labels.in_mask(allowed, allowed=False)
        return SamplingState(
            options, self._seed, sequence.choice, self._prompt, sequence.output, allowed
        )

    def forced(self, sequence: Sequence) -> int | None:
        """The token that sampling would be sure to give next, if its logits are not wanted."""
        parser = self._parser(sequence)
        if not parser.matcher or parser.choosing or self.wants_scores:
            return None
        return parser.matcher.only_token()

    def search(self, sequence: Sequence, output: StepOutput, row: int) -> LabelSearch | None:
        """The search for its label, if that is what this row begins."""
        labels, parser = self._labels, self._parser(sequence)
        if not labels or not parser.choosing:
            return None
        if parser.matcher:
            # It may think or call a tool instead, and a draw of the first token says which.
            allowed = labels.in_mask(parser.matcher.allowed(), allowed=True)
            state = self.sampling(sequence)
            state.allowed = allowed
            if output.sample([row], [state], keep=True)[0] not in labels.first_tokens:
                return None
        if self._shared_search and not sequence.output:
            return self._shared_search
        options = replace(self._options, temperature=0) if self._likeliest else self._options
        room = sequence.request.window - len(sequence.tokens)
        search = LabelSearch(labels, options, self._seed, labels.endings(self._prompt), room)
        if not sequence.output:
            self._shared_search = search
        return search

    def conclude(self, sequence: Sequence, label: Label) -> Delta:
        """A label leaves in one delta, so a replay never meets a part of one."""
        count = sequence.conclude(label.tokens)
        text, tokens = label.text, label.tokens[:count]
        if count < len(label.tokens):
            text = b"".join(label.pieces[:count]).decode(errors="ignore")
        delta = self.delta(sequence, ParsedDelta(text), None)
        scores = label.scores[:count]
        return replace(delta, tokens=tokens, scores=scores, probabilities=label.probabilities)

    def first_prompt_score(self) -> list[Scored]:
        """Nothing comes before a prompt's first token, so its score says only its text."""
        if self._options.prompt_logprobs is None:
            return []
        first = Candidate(self._prompt[0], self._tokenizer.shown(self._prompt[0]), 0.0)
        return [Scored(self.id, 0, [Score(first, [])])]

    def score(self, output: StepOutput, row: int, token: int, top: int | None = None) -> Score:
        top = self._options.logprobs if top is None else top
        values, likeliest = output.logprobs(row, [token], top or 0)
        chosen, *others = candidates(self._tokenizer, [token, *likeliest], values.tolist())
        return Score(chosen, others)

    def scored(self, position: int, output: StepOutput, rows: range) -> Scored:
        """The prompt's rows from `position` on score the tokens that follow them."""
        top, pairs = (
            self._options.prompt_logprobs,
            zip(rows, self._prompt[position + 1 :], strict=False),
        )
        return Scored(self.id, position + 1, [self.score(output, *pair, top) for pair in pairs])

    def parse(self, sequence: Sequence, token: int) -> tuple[ParsedDelta, bool]:
        """What a token adds, and whether the answer stops there. Its grammar may raise."""
        parser = self._parser(sequence)
        if parser.matcher:
            parser.matcher.take(token)
        if token in self._tokenizer.end_tokens:
            return ParsedDelta(), True
        return parser.push(token), parser.stopped

    def delta(self, sequence: Sequence, parsed: ParsedDelta, score: Score | None) -> Delta:
        """Reports the token that the sequence has just taken."""
        reason, shifts, stop_string = sequence.finish_reason, 0, None
        if reason:
            parser, shifts = self._parser(sequence), sequence.shifts
            del self.unfinished[sequence]
            parsed = parser.flush(parsed)
            stop_string = parser.stop_string
            reason = "tool_calls" if reason == "stop" and parser.calls else reason
        text, reasoning, calls = parsed
        tokens, scores = [sequence.output[-1]], [score] if score else []
        delta = Delta(
            self.id, sequence.choice, text, tokens, reason, shifts, scores, reasoning, list(calls)
        )
        return replace(delta, stop_string=stop_string) if stop_string else delta

    def _parser(self, sequence: Sequence) -> TextParser:
        """Made at the first token, so that a request that waits holds no matcher."""
        if parser := self.unfinished[sequence]:
            return parser
        stop, stop_token_ids = self._options.stop, self._options.stop_token_ids
        if self._rules:
            # The prompt's length keeps ids apart in a chat whose turns all have one seed.
            ids = partial(call_id, self._seed, len(self._prompt), sequence.choice)
            room = sequence.request.window - len(self._prompt)
            parser = output_parser(self._tokenizer, self._options, self._rules, ids, room)
        else:
            parser = TextParser(self._tokenizer, stop, stop_token_ids)
        self.unfinished[sequence] = parser
        return parser

    def _begins_label(self, labels: Labels, sequence: Sequence, token: int) -> bool:
        parser = self._parser(sequence)
        return parser.choosing and (not parser.matcher or token in labels.first_tokens)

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
            sequence.append(token, stops=self.parse(sequence, token)[1])
        if sequence.finish_reason:
            del self.unfinished[sequence]
