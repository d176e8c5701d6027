"""A URL and a JSON body in, a JSON body out, with no HTTP: what routes and batch lines share."""

import dataclasses

from slotwise.api.body import parse_body
from slotwise.api.link import Link
from slotwise.api.openai.chat import chat_generation
from slotwise.api.openai.completions import text_generation
from slotwise.api.openai.embeddings import embeddings
from slotwise.api.openai.generation import Generation
from slotwise.jobs.batch_lines import BatchLine
from slotwise.request.openai import (
    ChatFields,
    EmbeddingFields,
    HttpError,
    Json,
    TextFields,
    refuse_unless_neutral,
    unsupported_fields,
)
from slotwise_protocol.errors import refusal

Body = ChatFields | TextFields | EmbeddingFields

# Each also answers under /v1.
ENDPOINTS: dict[str, type[Body]] = {
    "/chat/completions": ChatFields,
    "/completions": TextFields,
    "/embeddings": EmbeddingFields,
}


async def answer_line(link: Link, line: BatchLine, seed: int, priority: int | None = None) -> Json:
    """The body that the route would give, whichever model the line names.

    `priority` replaces the body's, and `seed` stands in where the body has none.
    """
    fields = parse(line.url, bytearray(line.body))
    if priority is not None:
        fields.priority = priority
    if not isinstance(fields, EmbeddingFields):
        if fields.stream:
            raise refusal("stream", "only a whole answer can be given here")
        if fields.seed is None:
            fields.seed = seed
    # A link counts the scores of all its streams together, so each line has its own.
    return await whole(fields, dataclasses.replace(link, streams=[]))


def parse(url: str, body: bytearray) -> Body:
    if (shape := ENDPOINTS.get(url.removeprefix("/v1"))) is None:
        known = ", ".join(f"/v1{path}" for path in ENDPOINTS)
        raise HttpError(404, f"url: {url[:100]!a} is none of {known}")
    fields = parse_body(body, shape)
    refuse_unless_neutral(parse_body(body, unsupported_fields(shape.__struct_fields__)))
    return fields


async def whole(fields: Body, link: Link) -> Json:
    if isinstance(fields, EmbeddingFields):
        return await embeddings(fields, link)
    return await (await generation(fields, link)).whole()


async def generation(fields: ChatFields | TextFields, link: Link) -> Generation:
    if isinstance(fields, ChatFields):
        return chat_generation(fields, link)
    return await text_generation(fields, link)
