"""The prompt that a request to /api/generate stands for."""

from collections.abc import Iterable
from itertools import takewhile

from slotwise.api.defaults import with_model_messages
from slotwise.api.link import Link
from slotwise.api.ollama.requests import GenerateRequest
from slotwise.api.refusals import refusal
from slotwise.models.installed import Installed
from slotwise_protocol.errors import ErrorCode, SlotwiseError
from slotwise_protocol.request import Message, Prompt, Text, Tokens


async def prompt_of(body: GenerateRequest, link: Link, has_template: bool) -> Prompt:
    assert body.prompt
    system = [Message("system", body.system)] if body.system else []
    user = Message("user", body.prompt)
    if not (body.raw or has_template) and (system or _shapes_prompts(link.model)):
        message = (
            f"{link.model.name} needs a chat template for this, and its GGUF has none. slotwise "
            "cannot run a Modelfile's TEMPLATE: write the whole prompt and set raw, or pull a "
            "GGUF that has a template"
        )
        raise SlotwiseError(ErrorCode.TEMPLATE_ERROR, message, "model")
    plain = body.raw or not has_template
    if body.think and (plain or body.context):
        raise refusal("think", "it needs the model's chat template, and neither raw nor context")
    if not body.context:
        messages = [*system, user]
        return Text(body.prompt) if plain else body.chat(with_model_messages(link.model, messages))

    said = await link.detokenize(body.context, "context")
    if plain:
        return Tokens(body.context + await link.tokenize(Text(body.prompt), add_special=False))
    # Clients send the same system prompt with every turn.
    new = [message for message in system if message.content.strip() not in said]
    turn = await _after_an_answer(body, [*new, user], link)
    # An answer that ended by itself has the token that closes its turn already.
    closed = turn[:1] == body.context[-1:]
    return Tokens(body.context + (turn[1:] if closed else turn))


async def system_tokens(body: GenerateRequest, link: Link) -> int:
    """How much of the start of `context` is the system prompt, which the runner cannot tell."""
    if not (body.context and (system := body.system or link.model.system)):
        return 0
    opening = await link.tokenize(body.chat([Message("system", system), Message("user", "?")]))
    return len(_common_start(opening, body.context))


def _shapes_prompts(model: Installed) -> bool:
    """Whether Ollama would give the model more than the bare prompt."""
    bare = "".join((model.template or "").split()) in ("", "{{.Prompt}}")
    return bool(model.system or model.messages) or not bare


def _common_start(one: Iterable[int], other: Iterable[int]) -> list[int]:
    pairs = zip(one, other, strict=False)
    return [token for token, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)]


async def _after_an_answer(body: GenerateRequest, messages: list[Message], link: Link) -> list[int]:
    """The tokens of these messages in the middle of a chat: what follows two unlike answers."""
    chats = (body.chat([Message("user", "?"), Message("assistant", a), *messages]) for a in "ab")
    one, other = [await link.tokenize(chat) for chat in chats]
    return _common_start(reversed(one), reversed(other))[::-1]
