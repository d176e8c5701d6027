"""A model that is on this machine under a name."""

from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any, Literal


@dataclass(frozen=True)
class Installed:
    name: str  # With its tag, unless it is a file: org/repo:Q4_K_M, llama3.2:latest.
    path: Path
    size_bytes: int
    modified: datetime
    digest: str  # 64 hex digits that change when the model does. Not a hash of the weights.
    source: Literal["hub", "ollama", "file"]
    parameters: dict[str, Any] = field(default_factory=dict)
    system: str | None = None
    messages: list[dict[str, Any]] = field(default_factory=list)
