"""What a model's header says of it. Nothing here loads a model."""

from collections import Counter
from dataclasses import dataclass, field

from slotwise.models.header import Header
from slotwise.text.thinking import tags_in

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

    @property
    def capabilities(self) -> list[str]:
        causal = self.metadata.get(f"{self.family}.attention.causal", True)
        if self.metadata.get(f"{self.family}.pooling_type") or not causal:
            return ["embedding"]
        known = {"tools": "tools" in self.template, "thinking": tags_in(self.template)}
        return ["completion", *(name for name, present in known.items() if present)]

    @classmethod
    def of(cls, header: Header) -> "Facts":
        # As in Ollama, a long array such as the vocabulary is null.
        metadata = {**dict.fromkeys(header.array_lengths), **header.arrays, **header.metadata}
        metadata["general.parameter_count"] = header.parameter_count
        metadata.pop("tokenizer.huggingface.json", None)
        return cls(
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
