"""What a model in Ollama's store brings to every request, in any dialect."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import takewhile
from typing import Any

import msgspec

from slotwise.api.parameters import Parameters, option_fields
from slotwise.models.installed import Installed
from slotwise_protocol.errors import ErrorCode, SlotwiseError
from slotwise_protocol.request import Message


def with_model_messages(
    model: Installed, messages: Sequence[Message], system: str | None = None
) -> list[Message]:
    """The caller's system prompt or else the model's, the model's messages, then the caller's."""
    own = list(takewhile(lambda message: message.role in ("system", "developer"), messages))
    system = system or model.system
    first = [Message("system", system)] if system and not own else own
    with _blaming(model, "messages"):
        examples = msgspec.convert(model.messages, list[Message])
    return [*first, *examples, *messages[len(own) :]]


def model_options(model: Installed) -> dict[str, Any]:
    """Fields of Options, which rank above a dialect's defaults and below the request's."""
    if not model.parameters:
        return {}
    with _blaming(model, "parameters"):
        return option_fields(msgspec.convert(model.parameters, Parameters))


@contextmanager
def _blaming(model: Installed, part: str) -> Iterator[None]:
    try:
        yield
    except (msgspec.ValidationError, SlotwiseError) as error:
        message = f"the {part} in the Modelfile of {model.name} cannot be used: {error}"
        raise SlotwiseError(ErrorCode.BAD_MODEL, message, "model") from None
