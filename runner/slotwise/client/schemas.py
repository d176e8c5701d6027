"""A class or a dict as a JSON Schema, and the way back from JSON text."""

import inspect
import json
from collections.abc import Callable, Mapping
from typing import Any

import msgspec

from slotwise.client import fields
from slotwise.client.checks import refusal
from slotwise.text.schema import Unenforceable


def schema_text(schema: Any, field: str = "schema") -> str:
    try:
        return json.dumps(dict(schema) if isinstance(schema, Mapping) else _of_class(schema))
    except Unenforceable as cause:
        raise refusal(field, str(cause)) from None
    except (TypeError, ValueError, RuntimeError) as error:
        kinds = "a msgspec Struct, a pydantic model, a dataclass or a JSON Schema dict"
        raise refusal(field, f"give {kinds} ({error})") from None


def parser(schema: Any) -> Callable[[str], Any]:
    if isinstance(schema, Mapping):
        return json.loads
    if _is_pydantic(schema):
        return lambda text: schema.model_validate_json(text)
    return msgspec.json.Decoder(schema).decode


def description(cls: type) -> str:
    """The class's own docstring, and not the signature that `dataclass` puts in its place."""
    text = cls.__doc__ or ""
    return "" if text.startswith(f"{cls.__name__}(") else inspect.cleandoc(text)


def _is_pydantic(cls: object) -> bool:
    return hasattr(cls, "model_validate_json")


def _of_class(cls: Any) -> dict[str, Any]:
    if isinstance(cls, str):
        raise TypeError("got text")
    schema = fields.of_pydantic(cls) if _is_pydantic(cls) else fields.of_msgspec(cls)
    definitions = schema.get("$defs", {})
    for each in [schema, *definitions.values()]:
        # The class would drop other keys, so tokens spent on them would be lost.
        if "properties" in each:
            each.setdefault("additionalProperties", False)
    if reference := schema.pop("$ref", None):
        # Chat templates look for a tool's properties at the top.
        name = reference.rpartition("/")[2]
        schema |= definitions[name]
        if json.dumps(reference) not in json.dumps(definitions):
            del definitions[name]
        if not definitions:
            del schema["$defs"]
    return schema
