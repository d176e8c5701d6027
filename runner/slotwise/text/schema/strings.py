"""Turns formats and patterns into those that llguidance enforces exactly."""

from slotwise.text.schema.pattern import spellable
from slotwise.text.schema.tree import Schema, Unenforceable

# llguidance's own dates allow the year 0 and any 29 February, and its times a 60th second.
DATE = (
    "[1-9][0-9]{3}-((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)"
    "|(0[13578]|1[02])-31)"
    "|([1-9][0-9](0[48]|[2468][048]|[13579][26])|([2468][048]|[13579][26])00)-02-29"
)
_HOUR = "([01][0-9]|2[0-3]):[0-5][0-9]"
CLOCK = rf"{_HOUR}:[0-5][0-9](\.[0-9]{{1,9}})?"
_TIME = f"{CLOCK}(Z|[+-]{_HOUR})"
# In its durations, a small model adds digits for ever.
_SPAN = "T(#H(#M(#S)?)?|#M(#S)?|#S)"
_DURATION = f"P((#Y(#M(#D)?)?|#M(#D)?|#D)({_SPAN})?|{_SPAN}|#W)".replace("#", "[0-9]{1,4}")
_PATTERNS = {"date": DATE, "time": _TIME, "date-time": f"({DATE})T{_TIME}", "duration": _DURATION}
_FORMATS = {
    **{name: name for name in ("email", "hostname", "ipv4", "ipv6", "uri", "uuid")},
    **dict.fromkeys(("uri-reference", "iri", "iri-reference"), "uri"),
    "idn-email": "email",
    "idn-hostname": "hostname",
}
_UNENFORCED_FORMATS = ("regex", "uri-template", "json-pointer", "relative-json-pointer")


def spell_patterns(node: Schema) -> None:
    try:
        if (key := "pattern") in node:
            node[key] = spellable(node[key])
        if (key := "patternProperties") in node:
            rewritten = {spellable(pattern): value for pattern, value in node[key].items()}
            if len(rewritten) < len(node[key]):
                raise ValueError("one pattern in two spellings")
            node[key] = rewritten
    except ValueError as cause:
        raise Unenforceable(f"{key} cannot be enforced with {cause}") from None


def spell_format(node: Schema) -> None:
    """A format outside the standard is an annotation."""
    name = node.pop("format", None)
    if name in _UNENFORCED_FORMATS:
        raise Unenforceable(f'format "{name}" cannot be enforced')
    if name in _FORMATS:
        node["format"] = _FORMATS[name]
    elif name in _PATTERNS:
        node.setdefault("allOf", []).append({"pattern": f"^({_PATTERNS[name]})$"})
