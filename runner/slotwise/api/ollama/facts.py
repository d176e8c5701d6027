"""What a model's header says of it. Nothing here loads a model."""

from collections import Counter
from dataclasses import dataclass, field

import anyio
from aiohttp import web

from slotwise.models.check import check_model
from slotwise.models.header import Header
from slotwise.models.installed import Installed

# GGUF's general.file_type. The `gguf` package has this table too, but it imports numpy.
_FILE_TYPES = {
    0: "F32", 1: "F16", 2: "Q4_0", 3: "Q4_1", 7: "Q8_0", 8: "Q5_0", 9: "Q5_1", 10: "Q2_K",
    11: "Q3_K_S", 12: "Q3_K_M", 13: "Q3_K_L", 14: "Q4_K_S", 15: "Q4_K_M", 16: "Q5_K_S",
    17: "Q5_K_M", 18: "Q6_K", 19: "IQ2_XXS", 20: "IQ2_XS", 21: "Q2_K_S", 22: "IQ3_XS",
    23: "IQ3_XXS", 24: "IQ1_S", 25: "IQ4_NL", 26: "IQ3_S", 27: "IQ3_M", 28: "IQ2_S",
    29: "IQ2_M", 30: "IQ4_XS", 31: "IQ1_M", 32: "BF16", 36: "TQ1_0", 37: "TQ2_0",
}  # fmt: skip
_TEMPLATE = "tokenizer.chat_template"


@dataclass(frozen=True)
class Facts:
    family: str = ""
    parameter_size: str = ""
    quantization: str = ""
    template: str = ""
    metadata: dict[str, object] = field(default_factory=dict)

    @property
    def details(self) -> dict[str, object]:
        return {
            "parent_model": "",
            "format": "gguf",
            "family": self.family,
            "families": [self.family],
            "parameter_size": self.parameter_size,
            "quantization_level": self.quantization,
        }


class FactsCache:
    def __init__(self) -> None:
        self._by_digest: dict[str, Facts] = {}
        self._reading = anyio.Lock()

    async def of(self, model: Installed) -> Facts:
        """Raises BAD_MODEL for a file that is no model."""
        if model.digest not in self._by_digest:
            async with self._reading:
                if model.digest not in self._by_digest:
                    header = await anyio.to_thread.run_sync(check_model, model.path)
                    self._by_digest[model.digest] = _facts(header)
        return self._by_digest[model.digest]


def _facts(header: Header) -> Facts:
    # As in Ollama, a long array such as the vocabulary is null.
    metadata = {**dict.fromkeys(header.array_lengths), **header.arrays, **header.metadata}
    metadata["general.parameter_count"] = header.parameter_count
    metadata.pop("tokenizer.huggingface.json", None)
    return Facts(
        family=header.architecture,
        parameter_size=_rounded(header.parameter_count),
        quantization=_quantization(header),
        template=str(metadata.pop(_TEMPLATE, "")),
        metadata=metadata,
    )


def _rounded(count: int) -> str:
    for size, unit in ((1e9, "B"), (1e6, "M"), (1e3, "K")):
        if count >= size:
            return f"{count / size:.1f}{unit}"
    return str(count)


def _quantization(header: Header) -> str:
    number = header.metadata.get("general.file_type")
    if isinstance(number, int) and number in _FILE_TYPES:
        return _FILE_TYPES[number]
    sizes: Counter[str] = Counter()
    for tensor in header.tensors:
        sizes[tensor.type] += tensor.size_bytes
    return sizes.most_common(1)[0][0]


FACTS = web.AppKey("facts", FactsCache)
