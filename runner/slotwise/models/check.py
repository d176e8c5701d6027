"""Refuses a GGUF that cannot be a model, before a runner is started on it."""

from pathlib import Path

from slotwise.models.header import Header, read_header
from slotwise_protocol.errors import ErrorCode, SlotwiseError

# libllama aborts on some of these instead of returning an error.
_LIMITS = {"block_count": 512, "expert_count": 1024, "embedding_length": 1 << 20}


def check_model(path: Path) -> Header:
    header = read_header(path)
    if complaint := _complaint(header):
        raise SlotwiseError(ErrorCode.BAD_MODEL, f"{path} {complaint}")
    return header


def _complaint(header: Header) -> str | None:
    kind = header.metadata.get("general.type")
    if kind in ("mmproj", "projector") or header.architecture == "clip":
        return "is a multimodal projector, not a model. Use the GGUF that it was published with."
    if kind == "adapter":
        return "is a LoRA adapter, not a model. Merge it into its base with llama-export-lora."
    if kind == "imatrix":
        return "is an importance matrix, not a model. Use a GGUF that it was published with."
    if not header.architecture:
        return "names no architecture, so it is not a language model. Use another GGUF."
    if not header.tensors:
        return "holds no weights. Use a GGUF of the whole model."
    for name, limit in _LIMITS.items():
        count = header.metadata.get(f"{header.architecture}.{name}", 0)
        if not isinstance(count, int) or not 0 <= count <= limit:
            return f"is damaged: its {name} is {count!r}, and the limit is {limit}. Get it again."
    return None
