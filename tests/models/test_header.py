import ctypes
import random
import struct
from contextlib import suppress

import gguf
import pytest
from llama_cpp import _ggml

from slotwise.models.header import TensorInfo, read_header
from slotwise.models.resolve import resolve
from slotwise.models.tensor_types import TENSOR_TYPES
from slotwise_protocol.errors import ErrorCode, SlotwiseError
from tests.models.files import gguf_bytes, gguf_files, llama_repo, write_files

WHOLE = gguf_bytes(metadata={"tokens": ["a", "bc"], "heads": [4, 2], "scores": [0.5] * 1025})


def test_agrees_with_the_gguf_package(tiny_model):
    header, reader = read_header(tiny_model()), gguf.GGUFReader(tiny_model())
    fields = {k: f.contents() for k, f in reader.fields.items() if not k.startswith("GGUF.")}
    assert header.metadata == {k: v for k, v in fields.items() if not isinstance(v, list)}
    assert header.array_lengths == {k: len(v) for k, v in fields.items() if isinstance(v, list)}
    assert header.tensors == tuple(
        TensorInfo(t.name, tuple(t.shape), t.tensor_type.name, t.n_bytes, t.data_offset)
        for t in reader.tensors
    )
    assert header.parameter_count == sum(t.n_elements for t in reader.tensors)


def test_tensor_types_are_those_of_libllama():
    ggml = ctypes.CDLL(_ggml.libggml._name)
    for type_id, kind in TENSOR_TYPES.items():
        assert kind[1:] == (ggml.ggml_blck_size(type_id), ggml.ggml_type_size(type_id)), kind


def test_keeps_only_short_arrays_of_numbers(tmp_path):
    header = read_header(write_files(tmp_path, {"a.gguf": WHOLE}) / "a.gguf")
    assert header.arrays == {"heads": (4, 2)}
    assert header.array_lengths == {"tokens": 2, "heads": 2, "scores": 1025}


def test_any_shard_stands_for_the_whole_model(tmp_path):
    paths = sorted(write_files(tmp_path, gguf_files(shards=3)).glob("*.gguf"))
    header = read_header(paths[1])
    assert (header.architecture, header.paths) == ("llama", tuple(paths))
    assert header.parameter_count == 384
    assert resolve(str(paths[2])) == resolve(str(tmp_path)) == paths[0]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda paths: paths[2].unlink(), "lacks tiny-00003-of-00003.gguf"),
        (lambda paths: paths[1].write_bytes(paths[1].read_bytes()[:-1]), "00002.* is cut off"),
        (lambda paths: paths[1].write_bytes(paths[2].read_bytes()), "not one set"),
        (lambda paths: paths[0].rename(paths[0].with_name("a.gguf")), "original names"),
    ],
)
def test_a_broken_set_of_shards_is_refused(tmp_path, damage, cause):
    damage(sorted(write_files(tmp_path, gguf_files(shards=3)).glob("*.gguf")))
    with pytest.raises(SlotwiseError, match=cause):
        resolve(str(min(tmp_path.glob("*.gguf"))))


BAD_FILES = {
    "is empty": b"",
    "cut off inside its header": WHOLE[:100],
    f"cut off: it has {len(WHOLE) - 1:,} of {len(WHOLE):,} bytes": WHOLE[:-1],
    "web page": b"\n<!DOCTYPE html><html>",
    "git-lfs pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:00",
    "safetensors file": llama_repo()["model.safetensors"],
    "GGML format": b"tjgg\3\0\0\0",
    "Entry not found": b"Entry not found",
    "big-endian": b"GGUF\0\0\0\3",
    "GGUF version 9": b"GGUF\x09\0\0\0",
    "1,099,511,627,776 tensors": b"GGUF" + struct.pack("<IQQ", 3, 1 << 40, 1),
    "metadata keys": b"GGUF" + struct.pack("<IQQ", 3, 1, 1 << 40),
    "bytes in one string": b"GGUF" + struct.pack("<IQQQ", 3, 1, 1, 1 << 63),
    "tensor type 99": b"GGUF" + struct.pack("<IQQQ1sIQIQ", 3, 1, 0, 1, b"t", 1, 32, 99, 0),
    "block_count is 9999": gguf_bytes(metadata={"llama.block_count": 9999}),
    "projector": gguf_bytes(architecture="clip"),
    "adapter": gguf_bytes(metadata={"general.type": "adapter"}),
    "no weights": gguf_bytes(tensors=0),
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_a_bad_file_is_refused_by_cause(tmp_path, cause):
    path = write_files(tmp_path, {"bad.gguf": BAD_FILES[cause]}) / "bad.gguf"
    with pytest.raises(SlotwiseError) as caught:
        resolve(str(path))
    assert caught.value.code == ErrorCode.BAD_MODEL
    assert cause in caught.value.message.removeprefix(str(path))


def test_damage_raises_nothing_but_a_refusal(tmp_path):
    rng, path = random.Random(0), tmp_path / "bad.gguf"
    whole = gguf_bytes(metadata={"tokens": ["a", "bc"], "general.alignment": 32, "split.count": 0})
    for _ in range(200):
        data = bytearray(whole)
        data[rng.randrange(350)] = rng.choice([0, 1, 9, 255])
        path.write_bytes(data)
        with suppress(SlotwiseError):
            resolve(str(path))
    for length in range(0, len(whole), 23):
        path.write_bytes(whole[:length])
        with pytest.raises(SlotwiseError, match=r"cut off|empty"):
            resolve(str(path))
