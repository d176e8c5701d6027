"""The prompt that a request to /api/generate stands for."""

from collections.abc import Iterable
from itertools import takewhile
from typing import Any

from slotwise.api.link import Link
from slotwise.api.ollama.requests import GenerateRequest
from slotwise.request.prompts import build_prompt
from slotwise_protocol.errors import refusal
from slotwise_protocol.request import Chat, Message, Prompt, Text, Tokens


async def prompt_of(body: GenerateRequest, link: Link, has_template: bool) -> Prompt:
    assert body.prompt
    plain = body.raw or not has_template
    if body.think and (plain or body.context):
        raise refusal("think", "it needs the model's chat template, and neither raw nor context")
    fields = {} if plain else body.chat_fields()
    prompt = build_prompt(
        body.prompt, link.defaults, has_template, body.system or None, bool(body.raw), **fields
    )
    if not body.context:
        return prompt
    said = await link.detokenize(body.context, "context")
    if plain:
        return Tokens(body.context + await link.tokenize(Text(body.prompt), add_special=False))
    # Clients send the same system prompt with every turn.
    new = (
        [Message("system", body.system)] if body.system and body.system.strip() not in said else []
    )
    turn = await _after_an_answer([*new, Message("user", body.prompt)], fields, link)
    # An answer that ended by itself has the token that closes its turn already.
    closed = turn[:1] == body.context[-1:]
    return Tokens(body.context + (turn[1:] if closed else turn))


async def system_tokens(body: GenerateRequest, link: Link) -> int:
    """How much of the start of `context` is the system prompt, which the runner cannot tell."""
    if not (body.context and (system := body.system or link.model.system)):
        return 0
    chat = Chat([Message("system", system), Message("user", "?")], **body.chat_fields())
    opening = await link.tokenize(chat)
    return len(_common_start(opening, body.context))


def _common_start(one: Iterable[int], other: Iterable[int]) -> list[int]:
    pairs = zip(one, other, strict=False)
    return [token for token, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)]


async def _after_an_answer(
    messages: list[Message], fields: dict[str, Any], link: Link
) -> list[int]:
    """The tokens of these messages in the middle of a chat: what follows two unlike answers."""
    chats = (
        Chat([Message("user", "?"), Message("assistant", a), *messages], **fields) for a in "ab"
    )
    one, other = [await link.tokenize(chat) for chat in chats]
    return _common_start(reversed(one), reversed(other))[::-1]
