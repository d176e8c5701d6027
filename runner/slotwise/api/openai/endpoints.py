"""A URL and a JSON body in, a JSON body out, with no HTTP: what routes and batch lines share."""

from slotwise.api.body import parse_body
from slotwise.api.errors import HttpError, error_body, error_status
from slotwise.api.link import Link
from slotwise.api.metrics import Metrics
from slotwise.api.openai.chat import chat_generation
from slotwise.api.openai.completions import TextFields, text_generation
from slotwise.api.openai.embeddings import EmbeddingFields, embeddings
from slotwise.api.openai.generation import Generation
from slotwise.api.openai.lacking import refuse_lacking
from slotwise.api.openai.messages import ChatFields
from slotwise.api.openai.replies import Json
from slotwise.api.refusals import refusal
from slotwise.models.installed import Installed
from slotwise.supervisor.supervisor import Supervisor
from slotwise_protocol.errors import SlotwiseError

Body = ChatFields | TextFields | EmbeddingFields

# Each also answers under /v1.
ENDPOINTS: dict[str, type[Body]] = {
    "/chat/completions": ChatFields,
    "/completions": TextFields,
    "/embeddings": EmbeddingFields,
}


async def answer(
    url: str,
    body: bytes,
    supervisor: Supervisor,
    model: Installed,
    *,
    priority: int | None = None,
    seed: int | None = None,
    metrics: Metrics | None = None,
) -> tuple[int, Json]:
    """The status and body that the route would give, whichever model the body names.

    `priority` replaces the body's, and `seed` stands in where the body has none.
    """
    try:
        fields = parse(url, bytearray(body))
        if priority is not None:
            fields.priority = priority
        if not isinstance(fields, EmbeddingFields):
            if fields.stream:
                raise refusal("stream", "only a whole answer can be given here")
            if fields.seed is None:
                fields.seed = seed
        return 200, await whole(fields, Link(model, lambda: supervisor, metrics))
    except SlotwiseError as error:
        return error_status("/v1", error), error_body("/v1", error)


def parse(url: str, body: bytearray) -> Body:
    if (shape := ENDPOINTS.get(url.removeprefix("/v1"))) is None:
        known = ", ".join(f"/v1{path}" for path in ENDPOINTS)
        raise HttpError(404, f"url: {url[:100]!a} is none of {known}")
    fields = parse_body(body, shape)
    refuse_lacking(body, shape)
    return fields


async def whole(fields: Body, link: Link) -> Json:
    if isinstance(fields, EmbeddingFields):
        return await embeddings(fields, link)
    return await (await generation(fields, link)).whole()


async def generation(fields: ChatFields | TextFields, link: Link) -> Generation:
    if isinstance(fields, ChatFields):
        return chat_generation(fields, link)
    return await text_generation(fields, link)
