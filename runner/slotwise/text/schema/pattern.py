"""Keeps a schema's patterns to the characters that JSON without `\\u` escapes can spell.

llguidance drops the others from a literal, and lets a class that holds every control character
match any escape, those of a quote and a backslash included.
"""

import re

UNSPELLABLE = re.compile(r"[\x00-\x07\x0b\x0e-\x1f\x7f]")

_PIECE = re.compile(
    r"\\[xuUpP]\{[^{}]*\}|\\x\w{2}|\\u\w{4}|\\U\w{8}|\\[pP]?.|\[\^?\]?|\(\?[a-zA-Z-]*[:)]|.", re.S
)
_FLAGS = re.compile(r"\(\?[a-zA-Z-]*\)")
_NAMED_CLASS = re.compile(r"\\[sSWDpP]")
_CODE = re.compile(r"\\[xuU]\{?0*([0-9a-fA-F]{1,2})\}?")
_NAMED_CONTROLS = {r"\a": "\a", r"\v": "\v"}


def spellable(pattern: str) -> str:
    """It matches the same spellable strings. A `ValueError` says why there is none such."""
    pieces, depth = [], 0
    for piece in _PIECE.findall(pattern):
        if piece.startswith("["):
            pieces.append(piece if depth else f"[{piece}")
            depth += 1
        elif depth:
            depth -= piece == "]"
            pieces.append(piece if depth else f"]&&[^{UNSPELLABLE.pattern[1:]}]")
        elif _NAMED_CLASS.match(piece):
            pieces.append(f"[{piece}&&[^{UNSPELLABLE.pattern[1:]}]")
        elif piece.startswith("(?") and "x" in piece:
            raise ValueError("the flag x")
        elif control := UNSPELLABLE.search(_meaning(piece)):
            raise ValueError(f"the control character U+{ord(control[0]):04X}")
        else:
            pieces.append(piece)
    if depth:
        raise ValueError("an unclosed character class")
    return "".join(pieces)


def as_full_match(pattern: str) -> str | None:
    """A pattern that matches whole the strings in which this one is found, if that is simple."""
    branches: list[list[str]] = [[]]
    groups = classes = 0
    for piece in _PIECE.findall(pattern):
        if piece.startswith("[") or classes:
            classes += piece.startswith("[") - (piece == "]")
            # Within a class, these are no anchors.
            piece = {"^": r"\^", "$": r"\$"}.get(piece, piece)
        elif piece == "|" and not groups:
            branches.append([])
            continue
        else:
            groups += piece.startswith("(") - piece.endswith(")") * (piece != r"\)")
        branches[-1].append(piece)
    anything, whole = "(?s:.*)", []
    for pieces in branches:
        starts, ends = pieces[:1] == ["^"], pieces[-1:] == ["$"]
        inner = pieces[starts : len(pieces) - ends]
        if any(each in ("^", "$", r"\A", r"\z") or _FLAGS.fullmatch(each) for each in inner):
            return None
        whole.append(anything * (not starts) + "".join(inner) + anything * (not ends))
    return "|".join(whole)


def _meaning(piece: str) -> str:
    code = _CODE.fullmatch(piece)
    return chr(int(code[1], 16)) if code else _NAMED_CONTROLS.get(piece, piece)
