"""Reads a GGUF header without building its vocabulary, and refuses a file that is no model."""

import math
import mmap
import struct
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from slotwise.models.shards import shard_paths
from slotwise.models.tensor_types import TENSOR_TYPES
from slotwise_protocol.errors import ErrorCode, SlotwiseError

Scalar = bool | int | float | str

MAX_KEYS = 1 << 16
MAX_TENSORS = 1 << 18
MAX_ARRAY_ITEMS = 1 << 24
MAX_STRING_BYTES = 1 << 26
MAX_KEPT_ITEMS = 1024
# libllama aborts on some of these instead of returning an error.
_MAX_COUNTS = {"block_count": 512, "expert_count": 1024, "embedding_length": 1 << 20}

_STRING, _ARRAY = 8, 9
# struct's format for each of GGUF's number types.
_NUMBER_FORMATS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
# The architectures of drafts for speculative decoding, which cannot run alone.
_DRAFTS = ("dflash", "eagle3", "gemma4-assistant")
_AGAIN = "Download it again."


@dataclass(frozen=True, slots=True)
class TensorInfo:
    name: str
    shape: tuple[int, ...]  # In ggml's order: the length of a row comes first.
    type: str
    size_bytes: int
    offset: int  # In its own shard.


@dataclass(frozen=True)
class Header:
    paths: tuple[Path, ...]
    metadata: dict[str, Scalar]
    arrays: dict[str, tuple[float, ...]]  # Short arrays of numbers, such as heads per layer.
    array_lengths: dict[str, int]
    tensors: tuple[TensorInfo, ...]

    @property
    def architecture(self) -> str:
        return str(self.metadata.get("general.architecture", ""))

    @property
    def head_size(self) -> int:
        """Of an attention head, in a model whose layers are all alike."""

        def number(key: str) -> int:
            return int(self.metadata.get(f"{self.architecture}.{key}", 0))

        heads = number("attention.head_count") or 1
        return number("attention.key_length") or number("embedding_length") // heads

    @property
    def has_scoring_head(self) -> bool:
        """Whether it has weights that turn an embedding into one number, as a reranker does."""
        width = self.metadata.get(f"{self.architecture}.embedding_length")
        head = (each for each in self.tensors if each.name in ("cls.weight", "cls.output.weight"))
        return any(math.prod(tensor.shape) == width for tensor in head)

    @property
    def parameter_count(self) -> int:
        return sum(math.prod(tensor.shape) for tensor in self.tensors)


def check_model(path: Path) -> Header:
    """Call it before a runner is started on the file."""
    header = read_header(path)
    if complaint := _complaint(header):
        raise _bad(path, complaint)
    return header


def read_header(path: Path) -> Header:
    """Reads a file, or every shard of a split model given any one of them."""
    first = read_shard(path)
    count = first.metadata.get("split.count", 1)
    if count in (0, 1):
        return first
    paths = shard_paths(path)
    if len(paths) != count:
        raise _bad(
            path,
            f"is one of {count} shards, but its name does not say so. Give the shards their "
            "original names, which end like -00001-of-00003.gguf.",
        )
    if missing := [shard.name for shard in paths if not shard.is_file()]:
        raise _bad(
            path,
            f"is one of {count} shards, and its folder lacks {', '.join(missing[:8])}. "
            "Put every shard in that folder.",
        )
    shards = [first if shard == path else read_shard(shard) for shard in paths]
    tensors = tuple(tensor for shard in shards for tensor in shard.tensors)
    head = shards[0]
    if head.metadata.get("split.tensors.count") != len(tensors) or any(
        shard.metadata.get("split.no") != number for number, shard in enumerate(shards)
    ):
        raise _bad(path, "and the shards beside it are not one set. Download them all again.")
    return Header(tuple(paths), head.metadata, head.arrays, head.array_lengths, tensors)


def _complaint(header: Header) -> str | None:
    kind = header.metadata.get("general.type")
    if kind in ("mmproj", "projector") or header.architecture == "clip":
        return "is a multimodal projector, not a model. Use the GGUF that it was published with."
    if kind == "adapter":
        return "is a LoRA adapter, not a model. Give its base as the model, and this with --lora."
    if header.architecture in _DRAFTS:
        return "only drafts tokens for another model. Use the GGUF that it was published with."
    if kind == "imatrix":
        return "is an importance matrix, not a model. Use a GGUF that it was published with."
    if not header.architecture:
        return "names no architecture, so it is not a language model. Use another GGUF."
    if not header.tensors:
        return "holds no weights. Use a GGUF of the whole model."
    for name, limit in _MAX_COUNTS.items():
        count = header.metadata.get(f"{header.architecture}.{name}", 0)
        if not isinstance(count, int) or not 0 <= count <= limit:
            return f"is damaged: its {name} is {count!r}, and the limit is {limit}. Get it again."
    return None


def _bad(path: Path, complaint: str) -> SlotwiseError:
    return SlotwiseError(ErrorCode.BAD_MODEL, f"{path} {complaint}")


def read_shard(path: Path) -> Header:
    try:
        with path.open("rb") as file:
            if not (start := file.read(256)).startswith(b"GGUF"):
                raise _bad(path, _not_gguf(start))
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                return _HeaderReader(path, data).header()
    except FileNotFoundError:
        raise SlotwiseError(ErrorCode.MODEL_NOT_FOUND, f"There is no file {path}.") from None
    except OSError as error:
        raise _bad(path, f"cannot be read: {error.strerror}.") from None
    except struct.error:
        raise _bad(path, f"is cut off inside its header. {_AGAIN}") from None


def _not_gguf(start: bytes) -> str:
    if not start:
        return f"is empty. {_AGAIN}"
    if start.startswith(b"version https://git-lfs"):
        return "is a git-lfs pointer, not the model. Run `git lfs pull` in its repo."
    if start.removeprefix(b"\xef\xbb\xbf").lstrip().startswith(b"<"):
        return "is a web page, not a model. Give slotwise the repo's name (org/repo) instead."
    if start[8:10] == b'{"':
        return "is a safetensors file. Give slotwise the folder that holds it and config.json."
    if start[:4] in (b"lmgg", b"fmgg", b"tjgg"):
        return "is in the GGML format that GGUF replaced. Download a GGUF of this model."
    return f"is not a GGUF file: it starts with {start[:24]!r}. Check the path, or download again."


class _HeaderReader:
    """Reading past the end of the file raises struct.error."""

    def __init__(self, path: Path, data: mmap.mmap) -> None:
        self.path = path
        self.data = data
        self.at = len(b"GGUF")

    def header(self) -> Header:
        (version,) = self.unpack("I")
        if version not in (2, 3):
            found = "is big-endian" if version & 0xFFFF == 0 else f"has GGUF version {version}"
            raise _bad(self.path, f"{found}. Use a little-endian file of version 2 or 3.")
        tensor_count = self.count("Q", "tensors", MAX_TENSORS)
        metadata: dict[str, Scalar] = {}
        arrays: dict[str, tuple[float, ...]] = {}
        lengths: dict[str, int] = {}
        for _ in range(self.count("Q", "metadata keys", MAX_KEYS)):
            key, (kind,) = self.string(), self.unpack("I")
            if kind == _ARRAY:
                lengths[key], items = self.array()
                if items:
                    arrays[key] = items
            else:
                metadata[key] = self.scalar(kind)
        listed = [self.tensor() for _ in range(tensor_count)]
        tensors = self.place(listed, metadata.get("general.alignment", 32))
        return Header((self.path,), metadata, arrays, lengths, tensors)

    def place(self, listed: list[TensorInfo], alignment: Scalar) -> tuple[TensorInfo, ...]:
        """Makes the offsets absolute: the header counts them from its own end."""
        if not isinstance(alignment, int) or alignment < 1:
            raise self.damaged(f"its alignment is {alignment!r}")
        start = self.at + -self.at % alignment
        placed = tuple(replace(tensor, offset=start + tensor.offset) for tensor in listed)
        end = max((tensor.offset + tensor.size_bytes for tensor in placed), default=0)
        if end > len(self.data):
            raise _bad(
                self.path, f"is cut off: it has {len(self.data):,} of {end:,} bytes. {_AGAIN}"
            )
        return placed

    def tensor(self) -> TensorInfo:
        name = self.string()
        *shape, type_id, offset = self.unpack(f"{self.count('I', 'dimensions', 4)}QIQ")
        if type_id not in TENSOR_TYPES:
            raise _bad(
                self.path,
                f"stores {name} as tensor type {type_id}, which this release cannot run. "
                "Choose another quant, such as Q4_K_M.",
            )
        kind = TENSOR_TYPES[type_id]
        size_bytes = math.prod(shape) // kind.block_values * kind.block_bytes
        if size_bytes >= 1 << 44 or (shape and shape[0] % kind.block_values):
            raise self.damaged(f"{name} claims the shape {shape}")
        return TensorInfo(name, tuple(shape), kind.name, size_bytes, offset)

    def array(self) -> tuple[int, tuple[float, ...]]:
        (kind,) = self.unpack("I")
        length = self.count("Q", "items in one array", MAX_ARRAY_ITEMS)
        if kind == _STRING:
            self.skip_strings(length)
            return length, ()
        numbers = f"{length}{self.number_format(kind)}"
        if length <= MAX_KEPT_ITEMS:
            return length, self.unpack(numbers)
        self.unpack(f"{struct.calcsize('<' + numbers)}x")
        return length, ()

    def skip_strings(self, count: int) -> None:
        # A vocabulary and its merges run this half a million times, hence the locals.
        data, at, read = self.data, self.at, struct.Struct("<Q").unpack_from
        for _ in range(count):
            (length,) = read(data, at)
            if length > MAX_STRING_BYTES:
                raise self.damaged(f"it claims {length:,} bytes in one string")
            at += 8 + length
        self.at = at

    def scalar(self, kind: int) -> Scalar:
        return self.string() if kind == _STRING else self.unpack(self.number_format(kind))[0]

    def string(self) -> str:
        raw: bytes = self.unpack(f"{self.count('Q', 'bytes in one string', MAX_STRING_BYTES)}s")[0]
        return raw.decode(errors="replace")

    def number_format(self, kind: int) -> str:
        if kind not in _NUMBER_FORMATS:
            raise self.damaged(f"it has a value of unknown type {kind}")
        return _NUMBER_FORMATS[kind]

    def count(self, layout: str, what: str, limit: int) -> int:
        count: int = self.unpack(layout)[0]
        if count > limit:
            raise self.damaged(f"it claims {count:,} {what}")
        return count

    def unpack(self, layout: str) -> tuple[Any, ...]:
        packed = struct.Struct("<" + layout)
        values = packed.unpack_from(self.data, self.at)
        self.at += packed.size
        return values

    def damaged(self, cause: str) -> SlotwiseError:
        return _bad(self.path, f"is damaged: {cause}. {_AGAIN}")
