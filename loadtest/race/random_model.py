"""python -m loadtest.race.random_model OUT.gguf: random Q8_0 weights in Llama-3-8B's shape.

Its text is noise, but a token costs what it does in the real model.
"""

import math
from argparse import ArgumentParser
from collections.abc import Iterator
from itertools import count, islice, product
from pathlib import Path
from string import ascii_lowercase
from typing import NamedTuple

import numpy as np
from gguf import GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFWriter, LlamaFileType, TokenType

_BLOCK_WEIGHTS, _BLOCK_BYTES = 32, 34
# A prime, so that no two rows of the 8B model begin at the same block. Rows that overlap do so at
# an offset, which leaves them as uncorrelated as fresh draws.
_RING_BLOCKS = 4_000_037
# Of integers drawn evenly from -127 to 127.
_DEVIATION = 73.6
_CONTROL_TOKENS = ("<|begin_of_text|>", "<|end_of_text|>")
_SPACE = "\N{LATIN CAPITAL LETTER G WITH DOT ABOVE}"


class Dimensions(NamedTuple):
    layers: int = 32
    width: int = 4096
    ffn_width: int = 14_336
    heads: int = 32
    kv_heads: int = 8
    vocabulary: int = 128_256
    context: int = 8192

    def tensors(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        width, kv_width = self.width, self.width // self.heads * self.kv_heads
        yield "token_embd", (self.vocabulary, width)
        yield "output_norm", (width,)
        yield "output", (self.vocabulary, width)
        block = {
            "attn_norm": (width,),
            "attn_q": (width, width),
            "attn_k": (kv_width, width),
            "attn_v": (kv_width, width),
            "attn_output": (width, width),
            "ffn_norm": (width,),
            "ffn_gate": (self.ffn_width, width),
            "ffn_up": (self.ffn_width, width),
            "ffn_down": (width, self.ffn_width),
        }
        for layer in range(self.layers):
            yield from ((f"blk.{layer}.{name}", size) for name, size in block.items())


def write_model(path: Path, shape: Dimensions) -> None:
    writer = GGUFWriter(path, "llama")
    writer.add_name("random")
    writer.add_file_type(LlamaFileType.MOSTLY_Q8_0)
    writer.add_block_count(shape.layers)
    writer.add_context_length(shape.context)
    writer.add_embedding_length(shape.width)
    writer.add_feed_forward_length(shape.ffn_width)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_rope_dimension_count(shape.width // shape.heads)
    writer.add_rope_freq_base(500_000.0)
    writer.add_layer_norm_rms_eps(1e-5)
    _add_vocabulary(writer, shape.vocabulary)
    for name, size in shape.tensors():
        kind, size_bytes = GGMLQuantizationType.F32, 4 * size[0]
        if len(size) > 1:
            kind = GGMLQuantizationType.Q8_0
            size_bytes = math.prod(size) // _BLOCK_WEIGHTS * _BLOCK_BYTES
        writer.add_tensor_info(f"{name}.weight", size, np.dtype(np.float32), size_bytes, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    matrices = [size for _, size in shape.tensors() if len(size) > 1]
    blocks = _BlockRing(min(_RING_BLOCKS, sum(map(math.prod, matrices)) // _BLOCK_WEIGHTS))
    with path.open("ab") as file:
        for name, size in shape.tensors():
            file.write(bytes(-file.tell() % GGUF_DEFAULT_ALIGNMENT))
            if len(size) == 1:
                file.write(np.ones(size, np.float32).tobytes())
                continue
            # These deviations keep every layer's output near unit size.
            deviation = 1.0 if name == "token_embd" else size[-1] ** -0.5
            file.writelines(blocks.take(math.prod(size) // _BLOCK_WEIGHTS, deviation))


class _BlockRing:
    """Random Q8_0 blocks that are handed out round and round, as drawing 8.5 GB takes long."""

    def __init__(self, count: int) -> None:
        self._blocks = np.random.default_rng(0).integers(-127, 128, (count, _BLOCK_BYTES), np.int8)
        self._next = 0

    def take(self, count: int, deviation: float) -> Iterator[memoryview]:
        scale = np.array([deviation / _DEVIATION], np.float16).view(np.int16)
        while count:
            piece = self._blocks[self._next : self._next + count]
            piece.view(np.int16)[:, 0] = scale
            yield piece.data
            count -= len(piece)
            self._next = (self._next + len(piece)) % len(self._blocks)


def _add_vocabulary(writer: GGUFWriter, size: int) -> None:
    """Bytes, then every short word after a space, so that almost any sampled token has text."""
    # Byte-level BPE spells the unprintable bytes with the code points from 256 up.
    stand_ins = map(chr, count(256))
    singles = [c if c.isprintable() and c != " " else next(stand_ins) for c in map(chr, range(256))]
    spellings = (letters for n in count(1) for letters in product(ascii_lowercase, repeat=n))
    words = [_SPACE + "".join(s) for s in islice(spellings, size - 256 - len(_CONTROL_TOKENS))]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("llama-bpe")
    writer.add_token_list([*singles, *words, *_CONTROL_TOKENS])
    writer.add_token_types([TokenType.NORMAL] * (size - 2) + [TokenType.CONTROL] * 2)
    writer.add_token_merges([f"{word[:-1]} {word[-1]}" for word in words])
    writer.add_bos_token_id(size - 2)
    writer.add_eos_token_id(size - 1)
    writer.add_add_bos_token(True)
    # The load tests send chats.
    writer.add_chat_template(
        "{% for m in messages %}{{m.role}}: {{m.content}}\n{% endfor %}assistant:"
    )


if __name__ == "__main__":
    parser = ArgumentParser(prog="python -m loadtest.race.random_model", description=__doc__)
    parser.add_argument("out", type=Path, metavar="OUT.gguf")
    write_model(parser.parse_args().out, Dimensions())
