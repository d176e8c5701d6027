"""Turns a request's prompt into token ids that fit its window, or refuses it."""

import secrets
from array import array
from collections.abc import Iterable, Iterator

from slotwise.engine.backend import EmbeddingLimits, Tokenizer, TooManyTokens
from slotwise.engine.embeddings import EmbeddingInput
from slotwise.engine.truncation import Truncation
from slotwise.text.chat import ChatFormat
from slotwise.text.escaping import escaped
from slotwise_protocol.errors import SlotwiseError
from slotwise_protocol.messages import Accepted, Embed, Submit
from slotwise_protocol.request import MAX_PROMPT_BYTES, Chat, Prompt, Text, Tokens

# Enough of a prompt to show a thinking tag at its end.
_ENDING_TOKENS = 32


class PromptEncoder:
    def __init__(self, tokenizer: Tokenizer, chat_format: ChatFormat, window: int) -> None:
        self._tokenizer = tokenizer
        self.format = chat_format
        self._truncation = Truncation(tokenizer, self.format)
        self._window = window

    def accept(self, submit: Submit) -> Accepted:
        options = submit.options
        self._check(submit)
        window = min(self._window, options.window or self._window)
        prompt = self._prepared(submit.prompt)
        try:
            ids = self._encode(prompt, limit=None if options.truncate else window)
        except TooManyTokens as error:
            raise self._too_long(window, f"at least {error.at_least}") from None
        if not ids or prompt == Text(""):
            raise SlotwiseError.refusal("prompt", "it is empty")

        count = len(ids)
        if count >= window:
            if not options.truncate:
                raise self._too_long(window, str(count))
            prompt, ids = self._truncation.truncate(prompt, ids, options, window)
        keep = self._truncation.keep(prompt, ids, options, truncated=len(ids) < count)
        seed = secrets.randbits(63) if options.seed is None else options.seed
        reading = submit.reading if isinstance(prompt, Tokens) else None
        if isinstance(submit.prompt, Chat):
            ending = self._tokenizer.decode(ids[-_ENDING_TOKENS:])
            reading = self.format.reading(submit.prompt, ending)
        return Accepted(submit.id, ids, seed, window, keep, count - len(ids), reading)

    def tokenize(self, prompt: Prompt, add_special: bool) -> list[int]:
        return self._encode(self._prepared(prompt), add_bos=add_special)

    def _check(self, submit: Submit) -> None:
        n = submit.options.n
        if len(submit.resume) not in (0, n):
            raise SlotwiseError.refusal(
                "resume", f"it has {len(submit.resume)} choices, but n is {n}"
            )
        for ids in submit.resume:
            self._tokenizer.check(ids, "resume")
        self._tokenizer.check(submit.options.stop_token_ids, "stop_token_ids")
        self._tokenizer.check(list(submit.options.logit_bias), "logit_bias")

    def _prepared(self, prompt: Prompt) -> Prompt:
        """Checks a prompt, and escapes the control tokens typed into a chat."""
        if isinstance(prompt, Tokens):
            self._tokenizer.check(prompt.ids, "prompt")
            return prompt
        if isinstance(prompt, Text):
            _check_size([prompt.text])
            return prompt
        _check_size(_texts(prompt))
        self.format.check(prompt)
        prompt = escaped(prompt, self._tokenizer.escape)
        self.format.check_arrival(prompt)
        return prompt

    def _encode(self, prompt: Prompt, add_bos: bool = True, limit: int | None = None) -> list[int]:
        if isinstance(prompt, Tokens):
            return prompt.ids
        text = prompt.text if isinstance(prompt, Text) else self.format.render(prompt)
        return self._tokenizer.encode(text, add_bos, limit)

    def _too_long(self, window: int, count: str) -> SlotwiseError:
        widen = "a larger window for the request" if window < self._window else "a larger --ctx"
        return SlotwiseError.overflow(
            "prompt",
            window,
            f"the prompt has {count} tokens and the answer needs at least one. "
            f"Shorten the prompt, set truncate, or use {widen}.",
        )


def accept_input(
    embed: Embed, tokenizer: Tokenizer, limits: EmbeddingLimits
) -> tuple[Accepted, EmbeddingInput]:
    window = min(embed.window or limits.window, limits.window)

    def too_long(count: str) -> SlotwiseError:
        cause = f"the input has {count}. Shorten it, or set truncate."
        return SlotwiseError.overflow("input", window, cause)

    if isinstance(embed.prompt, Text):
        try:
            ids = tokenizer.encode(embed.prompt.text, True, None if embed.truncate else window)
        except TooManyTokens as error:
            raise too_long(f"at least {error.at_least}") from None
        except SlotwiseError as error:
            message = "input" + error.message.removeprefix(error.field or "")
            raise SlotwiseError(error.code, message, "input") from None
        prefix, suffix = limits.prefix, limits.suffix
        ids = ids if ids[: len(prefix)] == prefix else prefix + ids
    else:
        ids, suffix = embed.prompt.ids, []
        tokenizer.check(ids, "input")
    count = len(ids) + len(suffix)
    if not count:
        raise SlotwiseError.refusal("input", "it is empty")
    if count > window and not embed.truncate:
        raise too_long(str(count))
    ids = ids[: window - len(suffix)] + suffix
    cut = count - len(ids)
    accepted = Accepted(embed.id, ids, seed=0, window=window, keep=0, truncated_tokens=cut)
    return accepted, EmbeddingInput(embed.id, array("i", ids), cut, embed.priority)


def _texts(chat: Chat) -> Iterator[str]:
    for message in chat.messages:
        yield from (message.content, message.reasoning or "")
        yield from (call.arguments for call in message.tool_calls)
    for tool in chat.tools:
        yield from (tool.description, tool.parameters)


def _check_size(texts: Iterable[str]) -> None:
    try:
        size = sum(len(text.encode()) for text in texts)
    except UnicodeEncodeError:
        raise SlotwiseError.refusal(
            "prompt", "it is not valid Unicode: it holds a lone surrogate"
        ) from None
    if size > MAX_PROMPT_BYTES:
        raise SlotwiseError.refusal(
            "prompt", f"its {size:,} bytes are over the limit of {MAX_PROMPT_BYTES:,}"
        )
