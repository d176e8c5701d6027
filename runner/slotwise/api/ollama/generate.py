"""/api/generate and /api/chat. With nothing to answer, both load or unload the model."""

from functools import partial

from aiohttp import web

from slotwise.api.body import read_body
from slotwise.api.defaults import with_model_messages
from slotwise.api.ollama.facts import FACTS
from slotwise.api.ollama.ndjson import stream_lines
from slotwise.api.ollama.prompt import prompt_of
from slotwise.api.ollama.replies import Reply
from slotwise.api.ollama.requests import ChatRequest, GenerateRequest, TextRequest, refusal
from slotwise.api.responses import json_response
from slotwise.api.service import SERVICE, Service
from slotwise.models.installed import Installed
from slotwise_protocol.errors import SlotwiseError
from slotwise_protocol.request import Chat, Options, Prompt

routes = web.RouteTableDef()


@routes.post("/api/generate")
async def generate(request: web.Request) -> web.StreamResponse:
    service, body = request.app[SERVICE], await read_body(request, GenerateRequest)
    model, options = _resolve(service, body)
    reply = Reply(body.model or model.name, chat=False, with_context=not body.raw)
    if not body.prompt:
        return await _load_or_unload(service, model, body.keep_alive_s, reply)
    facts = await request.app[FACTS].of(model)
    runner = partial(service.supervisor, model, body.keep_alive_s)
    prompt = await prompt_of(body, model, bool(facts.template), runner)
    return await _answer(request, body, model, prompt, options, reply)


@routes.post("/api/chat")
async def chat(request: web.Request) -> web.StreamResponse:
    service, body = request.app[SERVICE], await read_body(request, ChatRequest)
    model, options = _resolve(service, body)
    reply = Reply(body.model or model.name, chat=True)
    if not body.messages:
        return await _load_or_unload(service, model, body.keep_alive_s, reply)
    prompt = Chat(with_model_messages(model, body.turns()))
    try:
        return await _answer(request, body, model, prompt, options, reply)
    except SlotwiseError as error:
        if error.message.startswith("prompt: "):
            raise refusal("messages", error.message.removeprefix("prompt: ")) from None
        raise


def _resolve(service: Service, body: TextRequest) -> tuple[Installed, Options]:
    body.check()
    model = service.find(body.model)
    return model, body.options_for(model)


async def _load_or_unload(
    service: Service, model: Installed, keep_alive_s: float | None, reply: Reply
) -> web.Response:
    if keep_alive_s != 0:
        await service.supervisor(model, keep_alive_s).loaded()
        return json_response(reply.done("load"))
    if resident := service.fleet.resident(model.path):
        service.fleet.unload(resident)
        if resident.supervisor.info and not resident.busy:
            await resident.gone.wait()
    return json_response(reply.done("unload"))


async def _answer(
    request: web.Request,
    body: TextRequest,
    model: Installed,
    prompt: Prompt,
    options: Options,
    reply: Reply,
) -> web.StreamResponse:
    service, streamed = request.app[SERVICE], body.stream is not False
    resident = service.fleet.resident(model.path)
    cold = resident is None or resident.supervisor.state != "ready"
    with service.generate(
        request, model, prompt, options, streamed=streamed, keep_alive_s=body.keep_alive_s
    ) as stream:
        if streamed:
            return await stream_lines(request, reply.lines(stream, cold))
        return json_response(await reply.last(stream, cold, with_text=True))
