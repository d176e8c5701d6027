"""The tokenizer routes, in vLLM's shapes and with llama-server's spellings."""

from aiohttp import web
from msgspec import Struct

from slotwise.api.body import read_body
from slotwise.api.openai.messages import ChatMessage, check_ending, to_chat
from slotwise.api.openai.refusals import lacking, refusal, renamed
from slotwise.api.responses import json_response
from slotwise.api.service import SERVICE
from slotwise.models.installed import Installed
from slotwise_protocol.errors import SlotwiseError
from slotwise_protocol.request import Count, Prompt, Text

routes = web.RouteTableDef()

_LACKING = ("tools", "chat_template", "chat_template_kwargs", "return_token_strs", "with_pieces")


class TokenizeFields(Struct):
    model: str | None = None
    prompt: str | None = None
    content: str | None = None
    messages: list[ChatMessage] | None = None
    add_special_tokens: bool | None = None
    add_special: bool | None = None
    parse_special: bool | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    tools: object = None
    chat_template: object = None
    chat_template_kwargs: object = None
    return_token_strs: object = None
    with_pieces: object = None


class DetokenizeFields(Struct):
    model: str | None = None
    tokens: list[Count] | None = None


@routes.post("/tokenize")
async def tokenize(request: web.Request) -> web.Response:
    service, fields = request.app[SERVICE], await read_body(request, TokenizeFields)
    model = service.find(fields.model)
    field, prompt = _prompt(fields, model)
    # vLLM adds the BOS token unless told not to, and llama-server only if told to.
    choices = (fields.add_special_tokens, fields.add_special, field != "content")
    add_special = next(choice for choice in choices if choice is not None)
    supervisor = service.supervisor(model)
    try:
        ids = await supervisor.tokenize(prompt, add_special)
    except SlotwiseError as error:
        raise renamed(error, {"prompt": field}) from None
    info = await supervisor.loaded()
    return json_response({"count": len(ids), "max_model_len": info.window, "tokens": ids})


@routes.post("/detokenize")
async def detokenize(request: web.Request) -> web.Response:
    service, fields = request.app[SERVICE], await read_body(request, DetokenizeFields)
    if fields.tokens is None:
        raise refusal("tokens", "a list of token ids is required")
    try:
        text = await service.supervisor(service.find(fields.model)).detokenize(fields.tokens)
    except SlotwiseError as error:
        raise renamed(error, {"ids": "tokens"}) from None
    return json_response({"prompt": text, "content": text})


@routes.get("/tokenizer_info")
async def tokenizer_info(request: web.Request) -> web.Response:
    service = request.app[SERVICE]
    info = await service.supervisor(service.find(request.query.get("model"))).loaded()
    return json_response(
        {
            "tokenizer_class": "GGUF",
            "bos_token": info.bos_token,
            "eos_token": info.eos_token,
            "chat_template": info.chat_template,
            "model_max_length": info.window,
            "vocab_size": info.vocabulary,
        }
    )


def _prompt(fields: TokenizeFields, model: Installed) -> tuple[str, Prompt]:
    """The prompt, and the field that it came in."""
    for name in _LACKING:
        if getattr(fields, name):
            raise lacking(name)
    if fields.parse_special is False:
        raise lacking("parse_special")
    if fields.prompt is not None:
        return "prompt", Text(fields.prompt)
    if fields.content is not None:
        return "content", Text(fields.content)
    if fields.messages is None:
        raise refusal("prompt", "one of prompt, content and messages is required")
    chat = to_chat(model, fields.messages)
    check_ending(chat, fields.add_generation_prompt, fields.continue_final_message)
    return "messages", chat
