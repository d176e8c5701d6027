"""/v1/completions."""

from typing import Annotated

from aiohttp import web
from msgspec import Meta

from slotwise.api.body import parse_body, read_bytes
from slotwise.api.openai.fields import Fields
from slotwise.api.openai.generation import respond
from slotwise.api.openai.rate_limits import find_model
from slotwise.api.openai.refusals import refusal, refuse_lacking, renamed
from slotwise.api.openai.replies import Json, Reply
from slotwise.api.service import SERVICE, Service
from slotwise.models.installed import Installed
from slotwise_protocol.errors import SlotwiseError
from slotwise_protocol.request import Count, Text, Tokens

DEFAULT_MAX_TOKENS = 16
# Prompts times n.
MAX_CHOICES = 1024


class TextFields(Fields):
    prompt: str | Annotated[list[str | Count | list[Count]], Meta(min_length=1)] | None = None


class TextReply(Reply):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(self, fields: Fields, model: Installed, echoes: list[str]) -> None:
        super().__init__(fields, model)
        # What each choice's text starts with.
        self._echoes = echoes

    def whole_text(self, index: int, text: str) -> Json:
        return {"text": self._echoes[index] + text}

    def chunk_text(self, index: int, text: str, first: bool) -> Json:
        return {"text": self._echoes[index] + text if first else text}


async def complete(request: web.Request) -> web.StreamResponse:
    fields = _parse(await read_bytes(request))
    model = find_model(request, fields.model)
    options = fields.options(model, DEFAULT_MAX_TOKENS)
    prompts = _prompts(fields, options.n)
    echoes = []
    for field, prompt in prompts.items():
        echo = await _spelled(request.app[SERVICE], model, field, prompt) if fields.echo else ""
        echoes += [echo] * options.n
    return await respond(request, model, prompts, options, TextReply(fields, model, echoes))


def _parse(body: bytearray) -> TextFields:
    fields = parse_body(body, TextFields)
    refuse_lacking(body)
    return fields


def _prompts(fields: TextFields, n: int) -> dict[str, Text | Tokens]:
    """Each prompt, under the name that a refusal gives it."""
    prompt = fields.prompt
    if prompt is None:
        raise refusal("prompt", "a string, a token array or a list of either is required")
    if isinstance(prompt, str):
        return {"prompt": Text(prompt)}
    if ids := [item for item in prompt if isinstance(item, int)]:
        if len(ids) < len(prompt):
            raise refusal("prompt", "a token array holds nothing but token ids")
        return {"prompt": Tokens(ids)}
    if len(prompt) * n > MAX_CHOICES:
        raise refusal("prompt", f"the number of prompts times n is over {MAX_CHOICES:,}")
    return {
        f"prompt[{at}]": Text(item) if isinstance(item, str) else Tokens(item)
        for at, item in enumerate(prompt)
        if not isinstance(item, int)
    }


async def _spelled(service: Service, model: Installed, field: str, prompt: Text | Tokens) -> str:
    if isinstance(prompt, Text):
        return prompt.text
    try:
        return await service.supervisor(model).detokenize(prompt.ids)
    except SlotwiseError as error:
        raise renamed(error, {"ids": field}) from None
