"""A constraint without the bounds on its strings, which tells what a bound kept a model from."""

import json
import re

from slotwise.text import schema
from slotwise.text.schema.tree import subschemas

# Escapes and classes come first, as a brace in one of them is no count.
_COUNTS = re.compile(
    r"\\.|\[\^?\]?(?:\\.|[^\]\\])*\]|\{\s*(\d{1,9})\s*,\s*(\d{1,9})\s*\}", re.DOTALL
)


def unbounded_regex(pattern: str) -> str:
    """{m,n} becomes {m,}. An exact count is a format, and {0,1} an option, so both stay."""

    def opened(match: re.Match[str]) -> str:
        is_bound = match[1] and int(match[2]) > max(1, int(match[1]))
        return f"{{{match[1]},}}" if is_bound else match[0]

    return _COUNTS.sub(opened, pattern)


def unbounded_schema(text: str) -> str:
    """The same text if it has no such bound."""
    root, has_bounds = schema.parsed(text), False
    for node in subschemas(root):
        if "maxLength" in node and node["maxLength"] != node.get("minLength"):
            del node["maxLength"]
            has_bounds = True
        if isinstance(pattern := node.get("pattern"), str):
            node["pattern"] = unbounded_regex(pattern)
            has_bounds |= node["pattern"] != pattern
    return json.dumps(root, ensure_ascii=False, separators=(",", ":")) if has_bounds else text
