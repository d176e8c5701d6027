"""The tokenizer routes, in vLLM's shapes and with llama-server's spellings."""

from aiohttp import web
from msgspec import Struct

from slotwise.api.body import read_body
from slotwise.api.model_client import ModelClient
from slotwise.api.responses import json_response
from slotwise.api.service import SERVICE
from slotwise.request.defaults import ModelDefaults
from slotwise.request.openai import ChatFields
from slotwise_protocol.errors import SlotwiseError, refusal
from slotwise_protocol.request import Count, Prompt, Text

routes = web.RouteTableDef()

_UNSUPPORTED = ("chat_template", "return_token_strs", "with_pieces")


class TokenizeFields(ChatFields):
    prompt: str | None = None
    content: str | None = None
    add_special_tokens: bool | None = None
    add_special: bool | None = None
    parse_special: bool | None = None
    chat_template: object = None
    return_token_strs: object = None
    with_pieces: object = None


class DetokenizeFields(Struct):
    model: str | None = None
    tokens: list[Count] | None = None


@routes.post("/tokenize")
async def tokenize(request: web.Request) -> web.Response:
    fields = await read_body(request, TokenizeFields)
    client = await _client(request, fields.model)
    field, prompt = _prompt(fields, client.defaults)
    # vLLM adds the BOS token unless told not to, and llama-server only if told to.
    choices = (fields.add_special_tokens, fields.add_special, field != "content")
    add_special = next(choice for choice in choices if choice is not None)
    try:
        ids = await client.tokenize(prompt, add_special)
    except SlotwiseError as error:
        raise error.respelled(fields.spellings() | {"prompt": field}) from None
    info = await client.loaded()
    return json_response({"count": len(ids), "max_model_len": info.window, "tokens": ids})


@routes.post("/detokenize")
async def detokenize(request: web.Request) -> web.Response:
    fields = await read_body(request, DetokenizeFields)
    if fields.tokens is None:
        raise refusal("tokens", "a list of token ids is required")
    client = await _client(request, fields.model)
    text = await client.detokenize(fields.tokens, "tokens")
    return json_response({"prompt": text, "content": text})


@routes.get("/tokenizer_info")
async def tokenizer_info(request: web.Request) -> web.Response:
    client = await _client(request, request.query.get("model"))
    info = await client.loaded()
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


async def _client(request: web.Request, name: str | None) -> ModelClient:
    service = request.app[SERVICE]
    return service.client(request, await service.find(name))


def _prompt(fields: TokenizeFields, defaults: ModelDefaults) -> tuple[str, Prompt]:
    """The prompt, and the field that it came in."""
    for name in _UNSUPPORTED:
        if getattr(fields, name):
            raise SlotwiseError.unsupported(name)
    if fields.parse_special is False:
        raise SlotwiseError.unsupported("parse_special")
    if fields.prompt is not None:
        return "prompt", Text(fields.prompt)
    if fields.content is not None:
        return "content", Text(fields.content)
    if fields.messages is None:
        raise refusal("prompt", "one of prompt, content and messages is required")
    return "messages", fields.chat(defaults)
