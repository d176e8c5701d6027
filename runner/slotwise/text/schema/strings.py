"""Rewrites string formats and patterns into those that llguidance enforces exactly.

Patterns are kept to the characters that JSON can spell without `\\u` escapes. llguidance drops the
others from a literal, and lets a class that holds every control character match any escape, those
of a quote and a backslash included.
"""

import re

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

CONTROL_CHARACTER = re.compile(r"[\x00-\x07\x0b\x0e-\x1f\x7f]")

_REGEX_TOKEN = re.compile(
    r"\\[xuUpP]\{[^{}]*\}|\\x\w{2}|\\u\w{4}|\\U\w{8}|\\[pP]?.|\[\^?\]?|\(\?[a-zA-Z-]*[:)]|.", re.S
)
_FLAGS = re.compile(r"\(\?[a-zA-Z-]*\)")
_NAMED_CLASS = re.compile(r"\\[sSWDpP]")
_CODE = re.compile(r"\\[xuU]\{?0*([0-9a-fA-F]{1,2})\}?")
_NAMED_CONTROLS = {r"\a": "\a", r"\v": "\v"}


def rewrite_patterns(node: Schema) -> None:
    try:
        if (key := "pattern") in node:
            node[key] = _without_controls(node[key])
        if (key := "patternProperties") in node:
            rewritten = {_without_controls(pattern): value for pattern, value in node[key].items()}
            if len(rewritten) < len(node[key]):
                raise ValueError("one pattern in two spellings")
            node[key] = rewritten
    except ValueError as cause:
        raise Unenforceable(f"{key} cannot be enforced with {cause}") from None


def rewrite_format(node: Schema) -> None:
    """A format outside the standard is an annotation."""
    name = node.pop("format", None)
    if name in _UNENFORCED_FORMATS:
        raise Unenforceable(f'format "{name}" cannot be enforced')
    if name in _FORMATS:
        node["format"] = _FORMATS[name]
    elif name in _PATTERNS:
        node.setdefault("allOf", []).append({"pattern": f"^({_PATTERNS[name]})$"})


def _without_controls(pattern: str) -> str:
    """The same pattern, less the control characters. A `ValueError` names what prevents that."""
    pieces, depth = [], 0
    for piece in _REGEX_TOKEN.findall(pattern):
        if piece.startswith("["):
            pieces.append(piece if depth else f"[{piece}")
            depth += 1
        elif depth:
            if piece == "]":
                depth -= 1
            pieces.append(piece if depth else f"]&&[^{CONTROL_CHARACTER.pattern[1:]}]")
        elif _NAMED_CLASS.match(piece):
            pieces.append(f"[{piece}&&[^{CONTROL_CHARACTER.pattern[1:]}]")
        elif piece.startswith("(?") and "x" in piece:
            raise ValueError("the flag x")
        elif control := CONTROL_CHARACTER.search(_unescaped(piece)):
            raise ValueError(f"the control character U+{ord(control[0]):04X}")
        else:
            pieces.append(piece)
    if depth:
        raise ValueError("an unclosed character class")
    return "".join(pieces)


def as_full_match(pattern: str) -> str | None:
    """Turns a pattern for `re.search` into one for `re.fullmatch`. None if that is not simple."""
    branches: list[list[str]] = [[]]
    groups = classes = 0
    for piece in _REGEX_TOKEN.findall(pattern):
        if piece.startswith("[") or classes:
            if piece.startswith("["):
                classes += 1
            elif piece == "]":
                classes -= 1
            # Within a class, these are no anchors.
            piece = {"^": r"\^", "$": r"\$"}.get(piece, piece)
        elif piece == "|" and not groups:
            branches.append([])
            continue
        elif piece == ")":
            groups -= 1
        elif piece.startswith("(") and not _FLAGS.fullmatch(piece):
            groups += 1
        branches[-1].append(piece)
    whole = []
    for pieces in branches:
        pieces = pieces[1:] if pieces[:1] == ["^"] else ["(?s:.*)", *pieces]
        pieces = pieces[:-1] if pieces[-1:] == ["$"] else [*pieces, "(?s:.*)"]
        if any(each in ("^", "$", r"\A", r"\z") or _FLAGS.fullmatch(each) for each in pieces):
            return None
        whole.append("".join(pieces))
    return "|".join(whole)


def _unescaped(piece: str) -> str:
    code = _CODE.fullmatch(piece)
    return chr(int(code[1], 16)) if code else _NAMED_CONTROLS.get(piece, piece)
