"""A Python caller's keywords, as the fields of `Options`."""

from typing import Any

from slotwise.request import schemas
from slotwise.request.inputs import builtin, checked
from slotwise.request.options import one_constraint
from slotwise_protocol.request import JsonSchema, OneOf, Regex


def given_options(
    schema: object, regex: Any = None, choices: Any = None, **fields: Any
) -> dict[str, Any]:
    ways = {
        "schema": None if schema is None else JsonSchema(schemas.schema_text(schema)),
        "regex": None if regex is None else Regex(checked(regex, str, "regex")),
        "choices": None if choices is None else OneOf(checked(choices, tuple[str, ...], "choices")),
        "constraint": fields.get("constraint"),
    }
    fields["constraint"] = one_constraint(ways)[1]
    fields = dict(builtin(fields))
    for name in "stop", "logit_bias":
        if fields.get(name) is None:
            fields.pop(name, None)
    if isinstance(fields.get("stop"), str):
        fields["stop"] = [fields["stop"]]
    return fields
