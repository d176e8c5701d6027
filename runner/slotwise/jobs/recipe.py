"""Everything but the model and the rows that decides what a job writes."""

import secrets
from collections.abc import Iterator
from hashlib import blake2b
from typing import Any

import msgspec
from msgspec.structs import asdict, replace

from slotwise_protocol.request import Options


class Recipe(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Journals store this. A new field needs a default under which old jobs run as before."""

    prompt: str | None = None
    system: str | None = None
    raw: bool = False
    output_column: str = "response"
    options: Options = Options()

    def seeded(self, earlier: "Recipe | None" = None) -> "Recipe":
        """A job without a seed draws one, and keeps it when it resumes."""
        if self.options.seed is not None:
            return self
        seed = earlier.options.seed if earlier else secrets.randbits(32)
        return replace(self, options=replace(self.options, seed=seed))

    def options_for(self, position: int, attempt: int) -> dict[str, Any]:
        digest = blake2b(f"{self.options.seed} {position} {attempt}".encode(), digest_size=8)
        return asdict(self.options) | {"seed": int.from_bytes(digest.digest()) >> 1}

    def changes_since(self, earlier: "Recipe") -> Iterator[str]:
        before = earlier._flat()
        for name, value in self._flat().items():
            if value != before[name]:
                flag = "-n" if name == "n" else "--" + name.replace("_", "-")
                yield f"{flag} was {_shown(before[name])} and is now {_shown(value)}"

    def to_json(self) -> str:
        # Defaults are spelled out, so that a release that changes one is noticed.
        return msgspec.json.encode(asdict(self) | {"options": asdict(self.options)}).decode()

    def _flat(self) -> dict[str, Any]:
        fields = asdict(self) | asdict(self.options)
        del fields["options"]
        return fields


def _shown(value: object) -> str:
    text = "unset" if value is None else msgspec.json.encode(value).decode()
    return text if len(text) <= 60 else text[:60] + "..."
