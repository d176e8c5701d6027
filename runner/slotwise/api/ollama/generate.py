"""/api/generate and /api/chat. With nothing to answer, both load or unload the model."""

from aiohttp import web
from msgspec.structs import replace

from slotwise.api.body import read_body
from slotwise.api.link import Link
from slotwise.api.ollama.prompt import prompt_of, system_tokens
from slotwise.api.ollama.replies import Reply
from slotwise.api.ollama.requests import ChatRequest, GenerateRequest, TextRequest
from slotwise.api.responses import json_response, stream_lines
from slotwise.api.service import SERVICE
from slotwise.models.installed import Installed
from slotwise.request.prompts import build_prompt, read_chat, read_tools
from slotwise_protocol.errors import SlotwiseError
from slotwise_protocol.request import Options, Prompt

routes = web.RouteTableDef()


@routes.post("/api/generate")
async def generate(request: web.Request) -> web.StreamResponse:
    body = await read_body(request, GenerateRequest)
    link, options = await _resolve(request, body)
    reply = Reply(body.model or link.model.name, chat=False, with_context=not body.raw)
    if not body.prompt:
        reason = await load_or_unload(request, link.model, body.keep_alive_s)
        return json_response(reply.done(reason))
    facts = await request.app[SERVICE].catalog.facts(link.model)
    prompt = await prompt_of(body, link, bool(facts.template))
    if options.keep != -1:
        options = replace(options, keep=max(options.keep or 0, await system_tokens(body, link)))
    return await _answer(request, body, link, prompt, options, reply)


@routes.post("/api/chat")
async def chat(request: web.Request) -> web.StreamResponse:
    body = await read_body(request, ChatRequest)
    link, options = await _resolve(request, body)
    reply = Reply(body.model or link.model.name, chat=True)
    if not body.messages:
        reason = await load_or_unload(request, link.model, body.keep_alive_s)
        return json_response(reply.done(reason))
    chat, system = replace(read_chat(body.messages), tools=read_tools(body.tools)), body.system
    prompt = build_prompt(chat, link.defaults, system=system or None, **body.chat_fields())
    return await _answer(request, body, link, prompt, options, reply)


async def load_or_unload(request: web.Request, model: Installed, keep_alive_s: float | None) -> str:
    """Says which it did."""
    service = request.app[SERVICE]
    if keep_alive_s != 0:
        await service.link(request, model, keep_alive_s).loaded()
        return "load"
    if resident := service.manager.resident(model.path):
        service.manager.unload(resident)
        if resident.supervisor.info and not resident.busy:
            await resident.gone.wait()
    return "unload"


async def _resolve(request: web.Request, body: TextRequest) -> tuple[Link, Options]:
    body.check()
    service = request.app[SERVICE]
    link = service.link(request, await service.find(body.model), body.keep_alive_s)
    return link, body.options_for(link.defaults)


async def _answer(
    request: web.Request,
    body: TextRequest,
    link: Link,
    prompt: Prompt,
    options: Options,
    reply: Reply,
) -> web.StreamResponse:
    resident = request.app[SERVICE].manager.resident(link.model.path)
    cold = resident is None or resident.supervisor.state != "ready"
    streamed = body.stream is not False
    try:
        with link.generate(prompt, options, streamed) as stream:
            if streamed:
                return await stream_lines(request, reply.lines(stream, cold))
            return json_response(await reply.whole(stream, cold))
    except SlotwiseError as error:
        prompt_field = "messages" if reply.chat else "prompt"
        raise error.respelled(
            {"prompt": prompt_field, "constraint": body.constraint()[0]}
        ) from None
