"""The ways to ask for structured output: OpenAI's, llama-server's and vLLM's."""

from typing import Any, Literal

from msgspec import Struct

from slotwise.api.constraints import JSON_MODE, Schema, one_of, only_one, regex, schema
from slotwise.api.refusals import lacking, refusal
from slotwise_protocol.request import Constraint


class NamedSchema(Struct):
    """`strict` is not read: a schema is always enforced."""

    schema: Schema = None


class ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema"] | None = None
    json_schema: NamedSchema | None = None
    schema: Schema = None

    def constraints(self) -> dict[str, Constraint | None]:
        if self.type == "text":
            return {}
        given = {
            "response_format.json_schema.schema": (self.json_schema or NamedSchema()).schema,
            "response_format.schema": self.schema,
        }
        found: dict[str, Constraint | None] = {
            field: constraint
            for field, value in given.items()
            if (constraint := schema(value, field))
        }
        if not found and self.type == "json_schema":
            raise refusal("response_format.json_schema.schema", "a JSON Schema is required")
        return found or {"response_format": JSON_MODE if self.type else None}


class StructuredOutputs(Struct):
    json: Schema = None
    json_object: bool | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: Any = None
    structural_tag: Any = None
    whitespace_pattern: Any = None

    def constraints(self) -> dict[str, Constraint | None]:
        for name in ("grammar", "structural_tag", "whitespace_pattern"):
            if getattr(self, name):
                raise lacking(f"structured_outputs.{name}")
        return {
            "structured_outputs.json": schema(self.json, "structured_outputs.json"),
            "structured_outputs.json_object": JSON_MODE if self.json_object else None,
            "structured_outputs.regex": regex(self.regex),
            "structured_outputs.choice": one_of(self.choice),
        }


class FormatFields(Struct):
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    json_schema: Schema = None
    guided_json: Schema = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None

    def constraint(self) -> tuple[str, Constraint | None]:
        return only_one(
            {
                **(self.response_format.constraints() if self.response_format else {}),
                **(self.structured_outputs.constraints() if self.structured_outputs else {}),
                "json_schema": schema(self.json_schema, "json_schema"),
                "guided_json": schema(self.guided_json, "guided_json"),
                "guided_regex": regex(self.guided_regex),
                "guided_choice": one_of(self.guided_choice),
            }
        )
