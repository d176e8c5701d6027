"""Parses one choice's tokens into thinking, answer and calls, and says which tokens may follow.

Its state is a function of the tokens, so feeding them to a new parser replays it.
"""

from collections.abc import Callable, Sequence
from math import inf

from msgspec import Struct

from slotwise.engine.backend import Tokenizer
from slotwise.engine.constraints import OutputRules
from slotwise.engine.grammar import Dictation, Grammar, GrammarMatcher
from slotwise.text import channels
from slotwise.text.channels import Header
from slotwise.text.holdback import Holdback
from slotwise.text.scanner import Scan, Scanner, Sink
from slotwise.text.thinking import ChannelTags, Tags, thinking_limit
from slotwise_protocol.messages import CallDelta
from slotwise_protocol.request import Options

_CHARACTER_BYTES = 4
_MARKS = {mark.encode() for mark in channels.MARKS}
_BODY_ENDS = {mark.encode() for mark in (channels.END, channels.START, channels.CHANNEL)}


class ParsedDelta(Struct, frozen=True, gc=False):
    """What one token adds to the answer."""

    text: str = ""
    reasoning: str = ""
    calls: Sequence[CallDelta] = ()


class TextParser:
    """For an answer that is only text."""

    matcher: GrammarMatcher | Dictation | None = None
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

    @property
    def is_at_rest(self) -> bool:
        """Whether text that begins no stop string would pass through it and leave no trace."""
        return self._answer.is_empty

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
        max_thinking: float = inf,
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
        self._max_thinking, self._thought_tokens = max_thinking, 0
        self._is_thinking = self._was_cut = self._ended = False
        # Where the bytes that are held back belong, if the answer ends now.
        self._leftovers: Sink = self._say
        self._reading = self._read()
        self._advance()

    @property
    def stopped(self) -> bool:
        return super().stopped or self._ended or (self.matcher is not None and self.matcher.done)

    def push(self, token: int) -> ParsedDelta:
        """The matcher must have taken the token already."""
        self.choosing = False
        if isinstance(self.matcher, Dictation):
            if not self.matcher.tokens:
                self._close_thinking()
            return ParsedDelta()
        if token in self._stop_token_ids and not self.matcher:
            return super().push(token)
        self._thought_tokens += self._is_thinking
        read = self._tokenizer.shown if token in self._rules.tag_tokens else self._tokenizer.piece
        if piece := read(token):
            self._scanner.unread += piece
        elif self._answer.is_sought(control := self._tokenizer.shown(token)):
            # What the scanner holds back came first, and may be the start of the stop string.
            self._leftovers(self._scanner.take(len(self._scanner.unread)))
            self._text += self._answer.push_control(control)
        self._advance()
        parsed = ParsedDelta(self._text, self._reasoning, self._calls)
        self._text, self._reasoning, self._calls = "", "", []
        return parsed

    def flush(self, last: ParsedDelta) -> ParsedDelta:
        tags, held = self._rules.tags, self._scanner.unread
        if not tags or held.decode(errors="replace") not in tags.strays:
            self._leftovers(held)
        # The generator refers to this parser: closing it frees the matchers at once.
        self._reading.close()
        self.matcher = None
        text = last.text + self._text + self._answer.flush()
        return ParsedDelta(text, last.reasoning + self._reasoning, last.calls)

    def _advance(self) -> None:
        next(self._reading)
        excess = self._thought_tokens - self._max_thinking
        # A character that has been begun may be finished.
        grace = _CHARACTER_BYTES - 1 if excess >= 0 and self._thoughts.is_in_character else 0
        if self._is_thinking and excess >= grace:
            # What is held back is white space, or the start of a tag that will not be finished.
            self._scanner.unread = b""
            self.matcher = Dictation(self._rules.closing, self._tokenizer.size)

    def _close_thinking(self) -> None:
        assert self._rules.tags
        self.matcher, self._was_cut = None, True
        self._scanner.unread = self._rules.tags.close.encode()
        self._advance()

    def _read(self) -> Scan[None]:
        rules, scanner, opened = self._rules, self._scanner, None
        if (yield from self._opens_thinking(rules.tags)) and rules.tags:
            opened = yield from self._read_thinking(rules.tags)
        if opened is None and rules.calls:
            first = rules.calls.openings.first
            opened = first.get((yield from scanner.opening(first)) or b"")
        # A constrained answer may quote a tag.
        if opened is None and not rules.bound:
            opened = yield from self._read_text()
        if opened is not None and not self._answer.stopped:
            yield from self._read_calls(opened)
        yield from scanner.rest(self._say)

    def _opens_thinking(self, tags: Tags | None) -> Scan[bool]:
        rules = self._rules
        if not tags or rules.thinking == "none":
            self._begin_answer()
            return False
        if rules.thinking == "begun":
            return True
        if rules.bound:
            self._begin_answer(rules.literals["open"])
        return bool((yield from self._scanner.opening([tags.open.encode()])))

    def _read_thinking(self, tags: Tags) -> Scan[bytes | None]:
        """If a call ends the thinking, returns what has been taken of it after its trigger."""
        rules, bound, scanner = self._rules, self._rules.bound, self._scanner
        self._follow()
        self._leftovers, self.may_end, self._is_thinking = self._think, not bound, True
        # A model may open its thinking again, though the prompt has.
        yield from scanner.opening([tags.open.encode()])
        yield from scanner.skip_space()
        openings = rules.calls.openings.in_thinking if rules.calls else {}
        end = yield from scanner.until(tags.close.encode(), *openings, sink=self._think, trim=True)
        self._leftovers, self.may_end, self._is_thinking = len, True, False
        if end in openings:
            return openings[end]
        if not bound:
            yield from scanner.skip_space()
        elif tags.gap:
            # Exactly this much is skipped, as the answer itself may start with white space.
            self._follow(rules.literals["gap"])
            yield from scanner.until(tags.gap.encode())
        self._begin_answer()
        self._leftovers = self._say
        return None

    def _read_text(self) -> Scan[bytes]:
        """Reads free text up to a call, and returns what has been taken of it after its trigger."""
        calls, tags, scanner = self._rules.calls, self._rules.tags, self._scanner
        openings = calls.openings.in_text if calls else {}
        strays: Sequence[str] = ()
        if tags:
            # A model that was cut short may try to think again, or to close its thinking itself.
            strays = tags.strays or ((tags.open, tags.close) if self._was_cut else ())
        markers = [*openings, *(stray.encode() for stray in strays)]
        while True:
            found = yield from scanner.until(*markers, sink=self._say, trim=bool(calls))
            if found in openings:
                return openings[found]
            assert tags
            start, rest = tags.open.encode().partition(found)[::2]
            reopens = not start and (yield from scanner.opening([rest])) is not None
            if reopens and (opened := (yield from self._read_thinking(tags))) is not None:
                return opened

    def _read_calls(self, opened: bytes) -> Scan[None]:
        scanner, calls = self._scanner, self._rules.calls
        assert calls
        self._text += self._answer.flush()
        self._leftovers = len
        scanner.unread = opened + scanner.unread
        self._follow(calls.grammar, sure=opened)
        yield from calls.format.read(scanner, calls.fields, self._begin_call)

    def _begin_answer(self, *instead: Grammar) -> None:
        self._follow(*self._rules.answers, *instead)
        # Markup would pass as the text of a string.
        if isinstance(self.matcher, GrammarMatcher) and not instead:
            self.matcher.avoided = self._rules.markup_tokens
        if self._rules.labels and not (self.matcher and self._scanner.unread):
            self.choosing, self._scanner.unread = True, b""

    def _follow(self, *grammars: Grammar, sure: bytes = b"") -> None:
        """From the unread bytes on, output follows one of these grammars, or is free."""
        self.matcher = None
        if grammars:
            self.matcher = matcher = GrammarMatcher(grammars, self._rules.unbounded)
            if self._scanner.unread and not matcher.begin_with(self._scanner.unread):
                self._scanner.unread = sure
                matcher.begin_with(sure)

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


class ChannelParser(OutputParser):
    """For gpt-oss, whose answer is a series of messages. `text/channels.py` describes them."""

    def _read(self) -> Scan[None]:
        rules, scanner = self._rules, self._scanner
        header: Header | None = None
        if rules.thinking == "begun":
            header = "thinking"
        elif rules.thinking == "none" and not rules.calls:
            header = "answer"
        written: set[Sink] = set()
        # A body holds nothing back, and a part of a header is no text.
        self._leftovers = len
        while True:
            header = header or (yield from self._read_header())
            if header in ("call", "call in thinking"):
                yield from self._read_calls(b"")
            if header == "answer" and rules.bound:
                self._begin_answer()
                yield from scanner.rest(self._say)
            self._follow()
            self._is_thinking = header == "thinking"
            self.may_end = not self._is_thinking
            sink = self._think if self._is_thinking else self._say
            if sink in written:
                sink(b"\n\n")
            written.add(sink)
            yield from self._read_body(sink)
            self._is_thinking, self.may_end, self._ended = False, True, header == "answer"
            header = None
            yield from self._read_turn()

    def _read_header(self) -> Scan[Header]:
        rules = self._rules
        may_think = rules.thinking != "none" and self._thought_tokens < self._max_thinking
        allowed = channels.headers(may_think, bool(rules.calls), rules.bound, rules.required)
        headers = {text.encode(): each for each in allowed for text in channels.HEADERS[each]}
        self._follow(*(rules.literals[each] for each in allowed))
        return headers[(yield from self._scanner.until(*headers))]

    def _read_body(self, sink: Sink) -> Scan[None]:
        """Takes a token at a time, so a tag that is spelled in ordinary tokens stays text."""
        scanner = self._scanner
        while scanner.unread not in _BODY_ENDS:
            piece = scanner.take(len(scanner.unread))
            if piece not in _MARKS:
                sink(piece)
            yield

    def _read_turn(self) -> Scan[None]:
        """Up to the next header. The model may have left out the end of its last message."""
        scanner = self._scanner
        if scanner.unread != channels.CHANNEL.encode():
            scanner.unread = scanner.unread.removeprefix(channels.END.encode())
            self._follow(self._rules.literals["turn"])
            yield from scanner.until(channels.TURN.encode())


def output_parser(
    tokenizer: Tokenizer, options: Options, rules: OutputRules, ids: Callable[[int], str], room: int
) -> OutputParser:
    """`room` is how many tokens the window has left after the prompt."""
    most_tokens = min(options.max_tokens or inf, inf if options.shift else room)
    limit = thinking_limit(options.max_thinking, most_tokens)
    parser = ChannelParser if isinstance(rules.tags, ChannelTags) else OutputParser
    return parser(tokenizer, options.stop, rules, ids, options.stop_token_ids, limit)
