"""/v1/chat/completions."""

from contextlib import suppress

from aiohttp import web

from slotwise.api.body import parse_body, read_bytes
from slotwise.api.openai.fields import Fields
from slotwise.api.openai.generation import respond
from slotwise.api.openai.messages import ChatMessage, check_ending, to_chat
from slotwise.api.openai.rate_limits import find_model
from slotwise.api.openai.refusals import lacking, refusal, refuse_lacking
from slotwise.api.openai.replies import Json, Reply
from slotwise_protocol.errors import SlotwiseError


class ChatFields(Fields):
    messages: list[ChatMessage] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None


class ChatReply(Reply):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def whole_text(self, index: int, text: str) -> Json:
        return {"message": {"role": "assistant", "content": text}}

    def chunk_text(self, index: int, text: str, first: bool) -> Json:
        return {"delta": {"role": "assistant", "content": text} if first else {"content": text}}


async def complete(request: web.Request) -> web.StreamResponse:
    fields = _parse(await read_bytes(request))
    if not fields.messages:
        # Curator sends this to read the model's rate limits off the refusal.
        with suppress(SlotwiseError):
            find_model(request, fields.model)
        raise refusal("messages", "at least one message is required")
    model = find_model(request, fields.model)
    chat = to_chat(model, fields.messages)
    check_ending(chat, fields.add_generation_prompt, fields.continue_final_message)
    reply = ChatReply(fields, model)
    return await respond(request, model, {"messages": chat}, fields.options(model), reply)


def _parse(body: bytearray) -> ChatFields:
    fields = parse_body(body, ChatFields)
    refuse_lacking(body)
    if fields.echo:
        raise lacking("echo")
    return fields
