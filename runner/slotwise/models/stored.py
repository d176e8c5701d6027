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
    template: str | None = None  # Ollama's Go template, which slotwise does not run.
    # Of its files. A listing of models leaves it out, as it takes reading them.
    fingerprint: str | None = None

    @property
    def identity(self) -> str:
        """All that decides its answers: the weights and, in Ollama's store, the Modelfile."""
        assert self.fingerprint
        return f"{self.fingerprint}+{self.digest}" if self.source == "ollama" else self.fingerprint
