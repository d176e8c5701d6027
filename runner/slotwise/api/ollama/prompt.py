"""The prompt that a request to /api/generate stands for."""

from collections.abc import Callable
from itertools import takewhile

from slotwise.api.defaults import with_model_messages
from slotwise.api.ollama.requests import GenerateRequest, refusal
from slotwise.models.installed import Installed
from slotwise.supervisor.supervisor import Supervisor
from slotwise_protocol.errors import ErrorCode, SlotwiseError
from slotwise_protocol.request import Chat, Message, Prompt, Text, Tokens


async def prompt_of(
    body: GenerateRequest, model: Installed, has_template: bool, runner: Callable[[], Supervisor]
) -> Prompt:
    """`runner` is called for each question, as a model may be unloaded between two."""
    assert body.prompt
    system = [Message("system", body.system)] if body.system else []
    user = Message("user", body.prompt)
    plain = body.raw or not (has_template or system)
    if not body.context:
        return Text(body.prompt) if plain else Chat(with_model_messages(model, [*system, user]))

    said = await _text_of(body.context, runner())
    if plain:
        return Tokens(body.context + await runner().tokenize(Text(body.prompt), add_special=False))
    # Clients send the same system prompt with every turn.
    new = [message for message in system if message.content.strip() not in said]
    turn = await _after_an_answer([*new, user], runner)
    # An answer that ended by itself has the token that closes its turn already.
    closed = turn[:1] == body.context[-1:]
    return Tokens(body.context + (turn[1:] if closed else turn))


async def _text_of(context: list[int], supervisor: Supervisor) -> str:
    try:
        return await supervisor.detokenize(context)
    except SlotwiseError as error:
        if error.code == ErrorCode.INVALID_REQUEST:
            raise refusal("context", error.message.removeprefix(f"{error.field}: ")) from None
        raise


async def _after_an_answer(messages: list[Message], runner: Callable[[], Supervisor]) -> list[int]:
    """The tokens of these messages in the middle of a chat: what follows two unlike answers."""
    chats = (Chat([Message("user", "?"), Message("assistant", a), *messages]) for a in "ab")
    one, other = [await runner().tokenize(chat) for chat in chats]
    pairs = zip(reversed(one), reversed(other), strict=False)
    return [token for token, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)][::-1]
