"""The folder being converted: its small files, and how to refuse it."""

from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import msgspec

from slotwise_protocol.errors import ErrorCode, SlotwiseError

T = TypeVar("T")


@dataclass(frozen=True)
class Source:
    folder: Path
    name: str  # As the user knows it: a repo, or the folder.

    def has(self, file: str) -> bool:
        return (self.folder / file).is_file()

    def read(self, file: str, schema: type[T], optional: bool = False) -> T:
        if not self.has(file):
            if optional:
                return schema()
            raise self.unsupported(f"it has no {file}")
        try:
            return msgspec.json.decode((self.folder / file).read_bytes(), type=schema)
        except ValueError as error:
            raise self.unsupported(f"its {file} is not understood ({error})") from None

    def unsupported(self, cause: str) -> SlotwiseError:
        return SlotwiseError(
            ErrorCode.BAD_MODEL,
            f"{self.name} cannot be converted: {cause}. Use a GGUF of it instead: look for a repo "
            "whose name ends in -GGUF, or make one with llama.cpp's convert_hf_to_gguf.py.",
        )

    def damaged(self, file: str, cause: str) -> SlotwiseError:
        return SlotwiseError(
            ErrorCode.BAD_MODEL, f"{self.folder / file} {cause}. Download it again."
        )
