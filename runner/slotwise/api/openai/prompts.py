"""A string, a token array or a list of either: what completions and embeddings take."""

from typing import Annotated

from msgspec import Meta

from slotwise.api.refusals import refusal
from slotwise_protocol.request import Count, Text, Tokens

Prompts = str | Annotated[list[str | Count | list[Count]], Meta(min_length=1)] | None


def named_prompts(given: Prompts, field: str, most: int) -> dict[str, Text | Tokens]:
    """Each prompt, under the name that a refusal gives it."""
    if given is None:
        raise refusal(field, "a string, a token array or a list of either is required")
    if isinstance(given, str):
        return {field: Text(given)}
    if ids := [item for item in given if isinstance(item, int)]:
        if len(ids) < len(given):
            raise refusal(field, "a token array holds nothing but token ids")
        return {field: Tokens(ids)}
    if len(given) > most:
        raise refusal(field, f"the list has {len(given):,} items, and this request takes {most:,}")
    return {
        f"{field}[{at}]": Text(item) if isinstance(item, str) else Tokens(item)
        for at, item in enumerate(given)
        if not isinstance(item, int)
    }
