"""Writes the GGUF: the header first, then each tensor in chunks, so memory stays flat."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Quant

from slotwise.models.cache import CONVERTED_QUANT, CONVERTER_VERSION, locked, replacing
from slotwise.models.convert.config import (
    EMBEDDING,
    OUTPUT,
    LlamaConfig,
    RopeConfig,
    TensorSpec,
    read_config,
    read_rope,
)
from slotwise.models.convert.source import Source
from slotwise.models.convert.tokenizer import Vocab, read_vocab
from slotwise.models.convert.weights import StoredTensor, read_weights
from slotwise.models.progress import Progress


@dataclass(frozen=True)
class Conversion:
    source: Source
    config: LlamaConfig
    rope: RopeConfig
    vocab: Vocab

    @classmethod
    def of(cls, source: Source) -> "Conversion":
        """Refuses whatever can be refused without the weights."""
        config = read_config(source)
        return cls(source, config, read_rope(source, config), read_vocab(source, config))

    def write(self, target: Path, progress: Progress) -> None:
        """Does nothing if the target exists, as when another process has just written it."""
        pairs = self._match_tensors()
        what = f"Converting {Path(self.source.name).name} to {CONVERTED_QUANT}"
        done_bytes, total_bytes = 0, sum(stored.size_bytes for _, stored in pairs)
        with locked(target, progress):
            if target.exists():
                return
            with replacing(target) as partial:
                progress(what, 0, total_bytes)
                name = target.stem.removesuffix(f"-{CONVERTED_QUANT}")
                self._write_header(partial, name, [spec for spec, _ in pairs])
                with partial.open("ab") as file:
                    for spec, stored in pairs:
                        for data, read_bytes in self._encoded(spec, stored):
                            file.write(data)
                            done_bytes += read_bytes
                            progress(what, done_bytes, total_bytes)
                        file.write(bytes(-file.tell() % gguf.GGUF_DEFAULT_ALIGNMENT))

    def _match_tensors(self) -> list[tuple[TensorSpec, StoredTensor]]:
        weights = read_weights(self.source)
        if self.config.tie_word_embeddings and OUTPUT in weights:
            weights.setdefault(EMBEDDING, weights.pop(OUTPUT))
        pairs = []
        for spec in self.config.tensors():
            stored = weights.pop(spec.source_name, None)
            if stored is None:
                raise self.source.unsupported(f"its weights lack {spec.source_name}")
            if stored.shape != spec.shape:
                raise self.source.unsupported(
                    f"{spec.source_name} has the shape {stored.shape}, where its config.json "
                    f"implies {spec.shape}"
                )
            pairs.append((spec, stored))
        # Older checkpoints save the rope frequencies, which follow from the config.
        if extra := [name for name in weights if not name.endswith(".inv_freq")]:
            raise self.source.unsupported(f"it has weights that Llama lacks, such as {extra[0]}")
        return pairs

    def _write_header(self, path: Path, name: str, tensors: list[TensorSpec]) -> None:
        """Ends the file just where the data of the first of `tensors` must begin."""
        writer = gguf.GGUFWriter(path, "llama")
        writer.add_type("model")
        writer.add_name(name)
        writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        writer.add_uint32("slotwise.converter_version", CONVERTER_VERSION)
        for part in (self.config, self.rope, self.vocab):
            part.add_metadata(writer)
        divisors = self.rope.frequency_divisors(self.config.head_size)
        if divisors is not None:
            writer.add_tensor_info(
                "rope_freqs.weight", divisors.shape, divisors.dtype, divisors.nbytes
            )
        for spec in tensors:
            quant = _quant(spec.shape)
            size_bytes = math.prod(gguf.quants.quant_shape_to_byte_shape(spec.shape, quant))
            writer.add_tensor_info(spec.name, spec.shape, np.dtype("f4"), size_bytes, quant)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        assert writer.fout
        writer.write_padding(writer.fout[0], writer.fout[0].tell())
        if divisors is not None:
            writer.write_tensor_data(divisors)
        writer.close()

    def _encoded(self, spec: TensorSpec, stored: StoredTensor) -> Iterator[tuple[bytes, int]]:
        """Yields GGUF data, and how many stored bytes it stands for."""
        head_size = self.config.head_size
        for rows in stored.chunks(row_multiple=head_size):
            # The comparison is also false for NaN. Q8_0 keeps its scales as float16.
            if not np.abs(rows).max() <= np.finfo(np.float16).max:
                cause = f"has values in {spec.source_name} that are NaN or beyond float16"
                raise self.source.damaged(stored.path.name, cause)
            if spec.rotary:
                # transformers rotates a head's first half with its second; ggml rotates pairs.
                halves = rows.reshape(-1, 2, head_size // 2, *rows.shape[1:])
                rows = halves.swapaxes(1, 2).reshape(rows.shape)
            data = gguf.quants.quantize(rows, _quant(spec.shape))
            yield data.tobytes(), stored.size_bytes * len(rows) // stored.shape[0]


def _quant(shape: tuple[int, ...]) -> Quant:
    if len(shape) == 1:
        return Quant.F32
    return Quant.F16 if shape[-1] % gguf.GGML_QUANT_SIZES[Quant.Q8_0][0] else Quant.Q8_0
