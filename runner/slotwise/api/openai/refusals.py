"""Refusals that name a field as its caller wrote it, and the fields that we lack."""

from typing import Any

import msgspec

from slotwise.api.body import parse_body
from slotwise_protocol.errors import ErrorCode, SlotwiseError

# False also stands for 0 and 0.0.
_OFF: tuple[object, ...] = (False, "", "none", [], {})
_OFF_WHEN_EMPTY = """
    tools functions logprobs top_logprobs n_probs suffix audio web_search_options
    reasoning reasoning_effort think chat_template chat_template_kwargs documents
    grammar structured_outputs structural_tag guided_regex guided_choice guided_grammar
    mirostat mirostat_mode dry_multiplier xtc_probability dynatemp_range top_a samplers
    min_tokens stop_token_ids bad_words allowed_token_ids include_stop_str_in_output
    prompt_logprobs truncate_prompt_tokens use_beam_search lora
"""
# Each would change the answer, unless it has one of these values. A field that only tunes one of
# them, such as dry_base, does nothing while that one is off.
_NEUTRAL: dict[str, tuple[object, ...]] = dict.fromkeys(_OFF_WHEN_EMPTY.split(), _OFF) | {
    "tool_choice": (*_OFF, "auto"),
    "function_call": (*_OFF, "auto"),
    "response_format": (*_OFF, {"type": "text"}),
    "modalities": (*_OFF, ["text"]),
    "typical_p": (*_OFF, 1),
    "tfs_z": (*_OFF, 1),
    "top_n_sigma": (*_OFF, -1),
    "skip_special_tokens": (True,),
    # The empty schema asks for JSON.
    "json_schema": (False, ""),
    "guided_json": (False, ""),
}
_Lacking = msgspec.defstruct("_Lacking", [(name, Any, None) for name in _NEUTRAL])


def refuse_lacking(body: bytearray) -> None:
    for name, value in msgspec.structs.asdict(parse_body(body, _Lacking)).items():
        if value is not None and value not in _NEUTRAL[name]:
            raise lacking(name)


def lacking(field: str) -> SlotwiseError:
    return refusal(field, "not supported, and ignoring it would change the answer")


def refusal(field: str, cause: str) -> SlotwiseError:
    return SlotwiseError(ErrorCode.INVALID_REQUEST, f"{field}: {cause}", field)


def renamed(error: SlotwiseError, spellings: dict[str, str]) -> SlotwiseError:
    """`spellings` maps the wire's names to the caller's."""
    if error.field is None or not (field := spellings.get(error.field.partition("[")[0])):
        return error
    message = error.message
    if message.startswith(f"{error.field}: "):
        message = field + message.removeprefix(error.field)
    return SlotwiseError(error.code, message, field)
