"""The fields that we lack, which are refused where ignoring them would change the answer."""

from functools import cache
from typing import Any

import msgspec

from slotwise.api.body import parse_body
from slotwise.api.refusals import lacking

# False also stands for 0 and 0.0.
_OFF: tuple[object, ...] = (False, "", "none", [], {})
_OFF_WHEN_EMPTY = """
    tools functions n_probs suffix audio web_search_options
    reasoning reasoning_effort think chat_template chat_template_kwargs documents
    grammar structural_tag guided_grammar guided_whitespace_pattern regex choice format
    mirostat mirostat_mode dry_multiplier xtc_probability dynatemp_range top_a samplers
    min_tokens bad_words allowed_token_ids include_stop_str_in_output
    prompt_logprobs truncate_prompt_tokens use_beam_search lora echo
"""
# Each would change the answer, unless it has one of these values. A field that only tunes one of
# them, such as dry_base, does nothing while that one is off.
_NEUTRAL: dict[str, tuple[object, ...]] = dict.fromkeys(_OFF_WHEN_EMPTY.split(), _OFF) | {
    "tool_choice": (*_OFF, "auto"),
    "function_call": (*_OFF, "auto"),
    "modalities": (*_OFF, ["text"]),
    "typical_p": (*_OFF, 1),
    "tfs_z": (*_OFF, 1),
    "top_n_sigma": (*_OFF, -1),
    "skip_special_tokens": (True,),
}


def refuse_lacking(body: bytearray, known: type[msgspec.Struct]) -> None:
    """Spares the fields of `known`, which this route has."""
    for name, value in msgspec.structs.asdict(parse_body(body, _others(known))).items():
        if value is not None and value not in _NEUTRAL[name]:
            raise lacking(name)


@cache
def _others(known: type[msgspec.Struct]) -> type[msgspec.Struct]:
    names = [name for name in _NEUTRAL if name not in known.__struct_fields__]
    return msgspec.defstruct("Lacking", [(name, Any, None) for name in names])
