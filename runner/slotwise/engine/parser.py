"""Parses one choice's tokens into thinking, answer and calls, and says which tokens may follow.

Its state is a function of the tokens, so feeding them to a new parser replays it.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from slotwise.engine.backend import Tokenizer
from slotwise.engine.constraints import OutputRules, ToolGrammar
from slotwise.engine.grammar import Grammar, GrammarMatcher
from slotwise.text.holdback import Holdback
from slotwise.text.scanner import Scan, Scanner, Sink
from slotwise.text.thinking import Tags
from slotwise_protocol.messages import CallDelta


class ParsedDelta(NamedTuple):
    """What one token adds to the answer."""

    text: str = ""
    reasoning: str = ""
    calls: Sequence[CallDelta] = ()


class TextParser:
    """For an answer that is only text."""

    matcher: GrammarMatcher | None = None
    # False while the model thinks, if the answer is bound to a grammar.
    may_end = True
    # True where a label would begin. The matcher then holds only what may come instead.
    choosing = False
    calls = 0

    def __init__(
        self, tokenizer: Tokenizer, stop: Sequence[str], stop_token_ids: Sequence[int] = ()
    ) -> None:
        self._tokenizer = tokenizer
        self._answer = Holdback(stop)
        self._stop_token_ids = stop_token_ids
        self._met_stop_token = False

    @property
    def stopped(self) -> bool:
        return self._answer.stopped or self._met_stop_token

    @property
    def stop_string(self) -> str | None:
        return self._answer.stop_string

    def push(self, token: int) -> ParsedDelta:
        if token in self._stop_token_ids:
            self._met_stop_token = True
            return ParsedDelta()
        if piece := self._tokenizer.piece(token):
            return ParsedDelta(self._answer.push(piece))
        return ParsedDelta(self._answer.push_control(self._tokenizer.shown(token)))

    def flush(self, last: ParsedDelta) -> ParsedDelta:
        """Ends the answer, and adds what was held back to its last delta."""
        return ParsedDelta(last.text + self._answer.flush())


class OutputParser(TextParser):
    def __init__(
        self,
        tokenizer: Tokenizer,
        stop: Sequence[str],
        rules: OutputRules,
        ids: Callable[[int], str],
        stop_token_ids: Sequence[int] = (),
    ) -> None:
        # A stop would cut a constrained answer short of being valid.
        if rules.bound:
            stop = stop_token_ids = ()
        super().__init__(tokenizer, stop, stop_token_ids)
        self._rules = rules
        self._ids = ids
        self._scanner = Scanner()
        self._text = self._reasoning = ""
        self._calls: list[CallDelta] = []
        self._thoughts = Holdback(())
        # Where the bytes that are held back belong, if the answer ends now.
        self._leftovers: Sink = self._say
        self._reading = self._read()
        next(self._reading)

    @property
    def stopped(self) -> bool:
        return super().stopped or (self.matcher is not None and self.matcher.done)

    def push(self, token: int) -> ParsedDelta:
        """The matcher must have taken the token already."""
        self.choosing = False
        read = self._tokenizer.shown if token in self._rules.tag_tokens else self._tokenizer.piece
        if token in self._stop_token_ids and not self.matcher:
            return super().push(token)
        if piece := read(token):
            self._scanner.unread += piece
            next(self._reading)
        elif self._answer.is_sought(control := self._tokenizer.shown(token)):
            # What the scanner holds back came first, and may be the start of the stop string.
            self._leftovers(self._scanner.take(len(self._scanner.unread)))
            self._text += self._answer.push_control(control)
        parsed = ParsedDelta(self._text, self._reasoning, self._calls)
        self._text, self._reasoning, self._calls = "", "", []
        return parsed

    def flush(self, last: ParsedDelta) -> ParsedDelta:
        self._leftovers(self._scanner.unread)
        # The generator refers to this parser: closing it frees the matchers at once.
        self._reading.close()
        self.matcher = None
        text = last.text + self._text + self._answer.flush()
        return ParsedDelta(text, last.reasoning + self._reasoning, last.calls)

    def _read(self) -> Scan[None]:
        rules, scanner = self._rules, self._scanner
        opened = None
        if rules.tags and rules.thinking != "none":
            opened = yield from self._read_thinking(rules.tags)
        else:
            self._begin_answer()
        if rules.calls:
            yield from self._read_calls(rules.calls, opened)
        yield from scanner.rest(self._say)

    def _read_thinking(self, tags: Tags) -> Scan[bytes | None]:
        """If a call ends the thinking, returns what has been taken of it after its trigger."""
        rules, bound, scanner = self._rules, self._rules.bound, self._scanner
        if rules.thinking == "possible":
            if bound:
                self._begin_answer(rules.literals[tags.open])
            if not (yield from scanner.opening([tags.open.encode()])):
                return None
        self._follow()
        self._leftovers, self.may_end = self._think, not bound
        # A model may open its thinking again, though the prompt has.
        yield from scanner.opening([tags.open.encode()])
        yield from scanner.skip_space()
        openings = rules.calls.openings.in_thinking if rules.calls else {}
        end = yield from scanner.until(tags.close.encode(), *openings, sink=self._think, trim=True)
        self._leftovers, self.may_end = len, True
        if end in openings:
            return openings[end]
        if not bound:
            yield from scanner.skip_space()
        elif tags.gap:
            # Exactly this much is skipped, as the answer itself may start with white space.
            self._follow(rules.literals[tags.gap])
            yield from scanner.until(tags.gap.encode())
        self._begin_answer()
        self._leftovers = self._say
        return None

    def _read_calls(self, calls: ToolGrammar, opened: bytes | None) -> Scan[None]:
        scanner, (first, in_text, *_) = self._scanner, calls.openings
        if opened is None and (opening := (yield from scanner.opening(first))):
            opened = first[opening]
        if opened is None:
            if self._rules.bound:
                # A constrained answer may quote the trigger.
                return
            opened = in_text[(yield from scanner.until(*in_text, sink=self._say, trim=True))]
            if self._answer.stopped:
                return
        self._text += self._answer.flush()
        self._leftovers = len
        scanner.unread = opened + scanner.unread
        self._follow(calls.grammar, sure=opened)
        yield from calls.format.read(scanner, calls.fields, self._begin_call)

    def _begin_answer(self, *instead: Grammar) -> None:
        self._follow(*self._rules.answers, *instead)
        if self._rules.labels and not (self.matcher and self._scanner.unread):
            self.choosing, self._scanner.unread = True, b""

    def _follow(self, *grammars: Grammar, sure: bytes = b"") -> None:
        """From the unread bytes on, output follows one of these grammars, or is free."""
        self.matcher = None
        if grammars:
            self.matcher = GrammarMatcher(grammars)
            if self._scanner.unread and not self.matcher.begin_with(self._scanner.unread):
                self._scanner.unread = sure
                self.matcher.begin_with(sure)

    def _say(self, piece: bytes) -> None:
        self._text += self._answer.push(piece)

    def _think(self, piece: bytes) -> None:
        self._reasoning += self._thoughts.push(piece)

    def _begin_call(self, name: str) -> Sink:
        index, characters = self.calls, Holdback(())
        self.calls += 1
        self._calls.append(CallDelta(index, self._ids(index), name))

        def extend(piece: bytes) -> None:
            if text := characters.push(piece):
                same = self._calls and self._calls[-1].index == index
                last = self._calls.pop() if same else CallDelta(index)
                self._calls.append(CallDelta(index, last.id, last.name, last.arguments + text))

        return extend
