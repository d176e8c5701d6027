"""gpt-oss's format, Harmony: an answer is a series of messages, each with a header and a body.

    <|channel|>analysis<|message|>Thinking.<|end|><|start|>assistant<|channel|>final<|message|>Hi.

The header names a channel, and for a call also the tool. A grammar holds the model to it.
"""

import re
from typing import Literal

START, CHANNEL, MESSAGE, END = "<|start|>", "<|channel|>", "<|message|>", "<|end|>"
CONSTRAIN = "<|constrain|>"
MARKS = START, CHANNEL, MESSAGE, END, CONSTRAIN
TURN = f"{START}assistant"
ANALYSIS, FINAL = f"{CHANNEL}analysis{MESSAGE}", f"{CHANNEL}final{MESSAGE}"
_COMMENTARY = f"{CHANNEL}commentary"
PREAMBLE = f"{_COMMENTARY}{MESSAGE}{{}}{END}{TURN}"

# The dot before the tool's name is left to the call's grammar, as `.get` is one token.
RECIPIENT = " to=functions"
_CONTENT_TYPES = [f"{lead}{kind}" for lead in (" ", f" {CONSTRAIN}") for kind in ("json", "code")]
_CONTENT_TYPES += f"{CONSTRAIN}json", f" {CONSTRAIN} json"
AFTER_RECIPIENT = "({}(commentary|analysis))?({})?".format(
    re.escape(CHANNEL), "|".join(map(re.escape, _CONTENT_TYPES))
)

Header = Literal["thinking", "answer", "preamble", "call", "call in thinking"]
# The model sometimes begins a commentary header, and then another.
_FALSE_STARTS = "", _COMMENTARY, f"{_COMMENTARY} to=assistant"
HEADERS: dict[Header, list[str]] = {
    "thinking": [start + ANALYSIS for start in _FALSE_STARTS],
    "answer": [
        f"{start}{CHANNEL}final{kind}{MESSAGE}"
        for start in _FALSE_STARTS
        for kind in ("", *_CONTENT_TYPES)
    ],
    "preamble": [_COMMENTARY + MESSAGE],
    "call": [RECIPIENT, _COMMENTARY + RECIPIENT],
    "call in thinking": [f"{CHANNEL}analysis{RECIPIENT}"],
}

# The model knows only low, medium and high.
EFFORTS = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}


def headers(may_think: bool, has_tools: bool, bound: bool, must_call: bool) -> list[Header]:
    """Those that may come next. `bound` says that the answer is not free text."""
    allowed: dict[Header, bool] = {
        "thinking": may_think,
        "answer": not must_call,
        "preamble": has_tools and not bound,
        "call": has_tools,
        "call in thinking": has_tools and may_think,
    }
    return [header for header, is_allowed in allowed.items() if is_allowed]
