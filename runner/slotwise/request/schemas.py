"""A class or a dict as a JSON Schema, and the way back from JSON text.

A class's schema gains what its parser demands, and its library's schema leaves out.
"""

import inspect
import json
from collections.abc import Callable, Mapping
from typing import Any

import msgspec
from msgspec import inspect as kinds

from slotwise.text.schema import CLOCK, DATE, Schema, Unenforceable
from slotwise_protocol.errors import refusal

_INTEGER = "0|-?[1-9][0-9]{0,17}"
_DECIMAL = r"-?(0|[1-9][0-9]{0,27})(\.[0-9]{1,28})?"
_BASE64 = "(#{4})*(#[AQgw]==|#{2}[AEIMQUYcgkosw048]=)?".replace("#", "[A-Za-z0-9+/]")
# msgspec reads no years, months or weeks.
_SPAN = "T(#H(#M)?(#S)?|#M(#S)?|#S)"
_DURATION = f"P(#D({_SPAN})?|{_SPAN})".replace("#", "[0-9]{1,4}")
_BYTES = kinds.BytesType, kinds.ByteArrayType, kinds.MemoryViewType
_RECORDS = kinds.StructType, kinds.DataclassType, kinds.TypedDictType, kinds.NamedTupleType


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
    schema = _of_pydantic(cls) if _is_pydantic(cls) else _of_msgspec(cls)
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


def _of_msgspec(cls: Any) -> Schema:
    root = msgspec.json.schema(cls)
    stack: list[tuple[kinds.Type, Schema]] = [(kinds.type_info(cls), root)]
    seen = set()
    while stack:
        kind, node = stack.pop()
        if (id(kind), id(node)) not in seen:
            seen.add((id(kind), id(node)))
            stack += _parts(kind, node, root)
            _tighten(kind, node)
    return root


def _of_pydantic(cls: Any) -> Schema:
    # Imported here: pydantic is the caller's dependency, and not ours.
    from pydantic.json_schema import GenerateJsonSchema

    class Generator(GenerateJsonSchema):
        def dict_schema(self, schema: Any) -> Schema:
            node, keys = super().dict_schema(schema), schema.get("keys_schema", {"type": "any"})
            spelled = self.generate_inner(keys)
            if "patternProperties" in node:
                node["additionalProperties"] = False
            elif spelled == {"type": "integer"}:
                _key_by_integers(node)
            elif spelled not in ({}, {"type": "string"}):
                node["propertyNames"] = spelled
            return node

        def decimal_schema(self, schema: Any) -> Schema:
            # Its other branch is a string of any text.
            node = super().decimal_schema(schema)
            numbers = (each for each in node.get("anyOf", ()) if each.get("type") == "number")
            return next(numbers, node)

    schema: Schema = cls.model_json_schema(schema_generator=Generator)
    return schema


def _parts(kind: kinds.Type, node: Any, root: Schema) -> list[tuple[kinds.Type, Schema]]:
    """A union has one member of each JSON type, so a wrong pairing finds nothing to change."""
    pairs: list[tuple[kinds.Type, Any]] = []
    if isinstance(kind, kinds.Metadata):
        pairs = [(kind.type, node)]
    elif isinstance(kind, kinds.UnionType):
        pairs = [(member, node) for member in kind.types]
    elif "anyOf" in node:
        pairs = [(kind, branch) for branch in node["anyOf"]]
    elif "$ref" in node:
        pairs = [(kind, root.get("$defs", {}).get(node["$ref"].removeprefix("#/$defs/")))]
    elif isinstance(kind, kinds.DictType):
        pairs = [(kind.value_type, node.get("additionalProperties"))]
    elif isinstance(kind, kinds.CollectionType):
        pairs = [(kind.item_type, node.get("items"))]
    elif isinstance(kind, kinds.TupleType):
        pairs = list(zip(kind.item_types, node.get("prefixItems", ()), strict=False))
    elif isinstance(kind, _RECORDS):
        named, listed = node.get("properties", {}), node.get("prefixItems", [])
        if isinstance(kind, kinds.StructType) and kind.tag is not None:
            tag, *listed = listed or [named.get(kind.tag_field, {})]
            if tag.get("enum") != [kind.tag]:
                return []
        pairs = [(field.type, named.get(field.encode_name)) for field in kind.fields]
        pairs += zip((field.type for field in kind.fields), listed, strict=False)
    return [(part, child) for part, child in pairs if isinstance(child, dict)]


def _tighten(kind: kinds.Type, node: Schema) -> None:
    if node.get("type") == "string" and (keywords := _string_keywords(kind)):
        node.pop("format", None)
        node |= keywords | node
    elif node.get("type") == "object" and isinstance(kind, kinds.DictType):
        keys = kind.key_type
        while isinstance(keys, kinds.Metadata):
            keys = keys.type
        if keys == kinds.IntType():
            _key_by_integers(node)
        elif not isinstance(keys, kinds.StrType | kinds.AnyType):
            raise Unenforceable("a dict's keys must be str or int, without bounds")


def _string_keywords(kind: kinds.Type) -> Schema:
    match kind:
        case kinds.DateTimeType(tz=tz):
            return _whole(f"({DATE})T{CLOCK}") if tz is False else {"format": "date-time"}
        case kinds.TimeType(tz=tz):
            return _whole(CLOCK) if tz is False else {"format": "time"}
        case kinds.TimeDeltaType():
            return _whole(_DURATION)
        case kinds.DecimalType():
            return _whole(_DECIMAL)
    if not isinstance(kind, _BYTES):
        return {}
    if kind.min_length or kind.max_length is not None:
        raise Unenforceable("the length of bytes cannot be enforced")
    return _whole(_BASE64)


def _key_by_integers(node: Schema) -> None:
    values = node.get("additionalProperties", True)
    node.setdefault("patternProperties", {f"^({_INTEGER})$": values})
    node["additionalProperties"] = False


def _whole(pattern: str) -> Schema:
    return {"pattern": f"^({pattern})$"}
