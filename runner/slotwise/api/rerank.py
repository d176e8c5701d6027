"""The rerank route, in the shape that Cohere's clients, vLLM and llama-server share."""

import secrets

from aiohttp import web
from msgspec.structs import replace

from slotwise.api.body import read_body
from slotwise.api.responses import json_response
from slotwise.api.service import SERVICE
from slotwise.request.rerank import RerankFields
from slotwise.request.vectors import RankedDocument, ranking

routes = web.RouteTableDef()


@routes.post("/v1/rerank")
@routes.post("/v2/rerank")
@routes.post("/rerank")
async def rerank(request: web.Request) -> web.Response:
    fields, service = await read_body(request, RerankFields), request.app[SERVICE]
    client, texts = service.client(request, await service.find(fields.model)), fields.texts
    # Cohere's two routes cut a long document. vLLM and llama-server, which have the third, do not.
    options = fields.wire_fields(client.defaults.options, truncate=request.path != "/rerank")
    replies = await client.rerank(fields.query, texts, **options)
    architecture = (await service.catalog.model_info(client.model)).family
    best = [
        replace(each, score=fields.relevance(each.score, architecture))
        for each in ranking(replies, texts)[: fields.top_n or None]
    ]
    tokens = sum(reply.prompt_tokens for reply in replies)
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    if cut := sum(reply.truncated_tokens for reply in replies):
        usage["truncated_tokens"] = cut
    return json_response(
        {
            "id": f"rerank-{secrets.token_hex(12)}",
            "object": "list",
            "model": fields.model or client.model.name,
            "results": [_result(each, fields.return_documents is not False) for each in best],
            "usage": usage,
        }
    )


def _result(ranked: RankedDocument, with_text: bool) -> dict[str, object]:
    result: dict[str, object] = {"index": ranked.index, "relevance_score": ranked.score}
    if with_text:
        result["document"] = {"text": ranked.document}
    if ranked.truncated_tokens:
        result["truncated_tokens"] = ranked.truncated_tokens
    return result
