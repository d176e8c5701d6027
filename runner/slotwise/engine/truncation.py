"""What is kept of a prompt: when it is truncated to fit, and when its answer shifts."""

from bisect import bisect_left

from msgspec.structs import replace

from slotwise.engine.backend import Tokenizer, TooManyTokens
from slotwise.engine.core.sequence import common_length
from slotwise.text.chat import ChatFormat
from slotwise_protocol.errors import SlotwiseError
from slotwise_protocol.request import Chat, Message, Options, Prompt, Tokens

_SYSTEM_ROLES = ("system", "developer")


class Truncation:
    def __init__(self, tokenizer: Tokenizer, chat_format: ChatFormat) -> None:
        self._tokenizer = tokenizer
        self._format = chat_format

    def truncate(
        self, prompt: Prompt, ids: list[int], options: Options, window: int
    ) -> tuple[Prompt, list[int]]:
        answer = min(options.max_tokens, window // 2) if options.max_tokens else window // 4
        budget = window - max(1, answer)
        head, tail = self._leading_bos(ids), 0
        if isinstance(prompt, Chat):
            recent = self._recent_turns(prompt, budget)
            if recent != prompt:
                prompt, ids = recent, self._encode(recent)
            if len(ids) <= budget:
                return prompt, ids
            head, tail = self._frame(prompt, ids)
        # keep=-1 means whatever is left of the prompt after the cut.
        head = max(head, options.keep or 0)
        if head + tail < budget:
            return prompt, ids[:head] + ids[head - budget :]
        # With a long system prompt, a shorter answer is better than no question.
        if len(ids) < window:
            return prompt, ids
        raise SlotwiseError.overflow(
            "prompt",
            window,
            f"the {head + tail} tokens that truncation must keep leave no room for the rest and "
            f"an answer of {answer}. Shorten the system prompt, or lower keep or max_tokens.",
        )

    def keep(self, prompt: Prompt, ids: list[int], options: Options, truncated: bool) -> int:
        """How many leading tokens a shift leaves in place."""
        asked = len(ids) if options.keep == -1 else min(options.keep or 0, len(ids))
        # A replay comes as tokens, with the count that was resolved for it.
        if isinstance(prompt, Tokens) and options.keep is not None:
            return asked
        if not options.shift and not truncated:
            return 0
        system = self._system_tokens(prompt, ids) if isinstance(prompt, Chat) else 0
        return max(system, self._leading_bos(ids), asked)

    def _recent_turns(self, chat: Chat, budget: int) -> Chat:
        """Drops the fewest old turns that make it fit, or else all but the last."""
        messages = chat.messages

        def since(start: int) -> Chat:
            systems = [each for each in messages[:start] if each.role in _SYSTEM_ROLES]
            return replace(chat, messages=systems + messages[start:])

        def fits(start: int) -> bool:
            try:
                return len(self._encode(since(start), limit=budget)) <= budget
            except TooManyTokens:
                return False

        # A turn starts with a user's message, so what is left alternates as before.
        starts = [at for at, message in enumerate(messages) if message.role == "user"] or [0]
        return since(starts[bisect_left(starts, True, hi=len(starts) - 1, key=fits)])

    def _encode(self, chat: Chat, limit: int | None = None) -> list[int]:
        return self._tokenizer.encode(self._format.render(chat), add_bos=True, limit=limit)

    def _system_tokens(self, chat: Chat, ids: list[int]) -> int:
        """Counts the system prompt as rendered, even one that the template supplies itself."""
        opening = ids[: self._frame(chat, ids)[0]]
        ends = [at + 1 for at, token in enumerate(opening) if token in self._tokenizer.end_tokens]
        end = max(ends, default=0)
        while 0 < end < len(opening) and self._tokenizer.piece(opening[end]).isspace():
            end += 1
        # What follows the last closed turn is the user's header, unless the template gives the
        # system prompt no turn of its own.
        systems = _leading_systems(chat.messages)
        header = self._tokenizer.decode(opening[end:])
        if systems and (not end or any(each.content.strip() in header for each in systems)):
            return len(opening)
        return end

    def _frame(self, chat: Chat, ids: list[int]) -> tuple[int, int]:
        """Counts the tokens before the first user's words, and those that open the answer.

        Many templates refuse a system prompt alone, so it is rendered with a blank question.
        """
        systems = _leading_systems(chat.messages)
        try:
            before, after = self._format.split(
                replace(chat, messages=[*systems, Message("user", "")])
            )
        except SlotwiseError:
            return self._leading_bos(ids), 0
        opening = self._tokenizer.encode(before, add_bos=True)
        closing = self._tokenizer.encode(after.removeprefix(" "))
        return common_length(opening, ids), common_length(closing[::-1], ids[::-1])

    def _leading_bos(self, ids: list[int]) -> int:
        return int(ids[0] == self._tokenizer.bos)


def _leading_systems(messages: list[Message]) -> list[Message]:
    others = (at for at, message in enumerate(messages) if message.role not in _SYSTEM_ROLES)
    return messages[: next(others, len(messages))]
