"""Hugging Face names, in each of the ways that people write them."""

import re
from dataclasses import dataclass
from urllib.parse import unquote

LATEST = "latest"

_PART = r"\w(?:[\w.-]{0,94}\w)?"
_NAME = re.compile(
    rf"""
    (?P<host>(?:https?://)?(?:www\.)?(?:hf|huggingface)\.co/|https://)?+
    (?P<repo>{_PART}/{_PART})
    (?: :(?P<tag>[\w./+-]{{1,255}})
      | /(?:blob|resolve)/main/(?P<file>[\w./%+-]{{1,255}}\.gguf)(?:\?.*)?
      | /tree/main/?
      | /?
    )
    """,
    re.VERBOSE | re.ASCII | re.IGNORECASE,
)


@dataclass(frozen=True)
class HubName:
    repo: str
    tag: str = LATEST  # Lower case: a quant, or a file's name.
    has_host: bool = False

    def __str__(self) -> str:
        return self.repo if self.tag == LATEST else f"{self.repo}:{self.tag}"


def parse_hub_name(text: str) -> HubName | None:
    match = _NAME.fullmatch(text)
    # The hub allows neither in a name, and its cache joins the parts with "--".
    if not match or ".." in match["repo"] or "--" in match["repo"]:
        return None
    tag = match["tag"] or unquote(match["file"] or LATEST)
    return HubName(match["repo"], tag.lower(), match["host"] is not None)
