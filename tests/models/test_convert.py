import hashlib
import json

import llama_cpp
import numpy as np
import pytest

from slotwise.models.convert import weights as weights_module
from slotwise.models.header import check_model
from slotwise_protocol.errors import ErrorCode, SlotwiseError
from tests.models.converted import load
from tests.models.files import (
    CONFIG,
    llama_repo,
    llama_weights,
    safetensors,
)
from tests.models.reference import reference_logits
from tests.models.tiny_tokenizers import tokenizer_json

SCALED = {"factor": 4.0, "original_max_position_embeddings": 64}
LLAMA3 = SCALED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = SCALED | {"rope_type": "yarn"}
WEIGHTS = llama_weights(CONFIG)


@pytest.mark.parametrize(
    ("changes", "storage"),
    [
        ({}, {}),
        ({"tie_word_embeddings": True}, {"dtype": "F16"}),
        ({"num_key_value_heads": 4}, {"dtype": "F32", "shards": 3}),
        ({"head_dim": 32}, {}),
        ({"hidden_size": 72, "intermediate_size": 50, "vocab_size": 283}, {}),
        ({"attention_bias": True, "mlp_bias": True}, {}),
        ({"rope_scaling": {"type": "linear", "factor": 4.0}}, {}),
        ({"rope_scaling": LLAMA3}, {}),
        ({"rope_scaling": LLAMA3, "head_dim": 24}, {}),
        ({"rope_scaling": YARN}, {}),
        ({"rope_scaling": YARN | {"attention_factor": 0.8}}, {}),
        ({"rope_parameters": LLAMA3 | {"rope_theta": 50}}, {}),
    ],
    ids=str,
)
def test_libllama_gives_the_logits_of_the_source(convert, monkeypatch, changes, storage):
    monkeypatch.setattr(weights_module, "CHUNK_VALUES", 1500)
    config = CONFIG | changes
    tokens = np.random.default_rng(1).integers(0, 256, 48).tolist()
    expected = reference_logits(config, llama_weights(config), tokens)

    with load(convert(llama_repo(config, **storage)), logits_all=True) as model:
        model.eval(tokens)
        error = model.scores[: len(tokens)] - expected

    # libllama rounds activations to eight bits. A wrong rope or head order gives over 0.2.
    assert error.std() / expected.std() < 0.04


def test_matrices_are_q8_0_unless_their_rows_do_not_divide(convert):
    header = check_model(convert(llama_repo(CONFIG | {"intermediate_size": 50})))
    types = {tensor.name: tensor.type for tensor in header.tensors}
    names = ("blk.0.ffn_up.weight", "blk.0.ffn_down.weight", "blk.0.ffn_norm.weight")
    assert [types[name] for name in names] == ["Q8_0", "F16", "F32"]


def test_tied_embeddings_may_be_saved_as_the_output(convert):
    weights = {k: v for k, v in WEIGHTS.items() if "embed_tokens" not in k}
    files = llama_repo(CONFIG | {"tie_word_embeddings": True})
    header = check_model(convert(files | {"model.safetensors": safetensors(weights)}))
    names = {tensor.name for tensor in header.tensors}
    assert names & {"token_embd.weight", "output.weight"} == {"token_embd.weight"}


# Journals name their model by its content, so these files may never change.
RELEASED = {
    "gpt-2": ({}, "59841f246f6d6f83"),
    "smollm": ({"tie_word_embeddings": True, "hidden_size": 72}, "534610e9501f3af4"),
    "llama-bpe": ({"rope_scaling": LLAMA3, "eos_token_id": [2, 3]}, "36e790981ce34ac9"),
    "sentencepiece": ({"rope_scaling": YARN, "attention_bias": True}, "5fbca0b8dd415047"),
}


@pytest.mark.parametrize("kind", RELEASED)
def test_a_llama_converts_to_the_bytes_that_it_did_in_the_first_release(convert, kind):
    changes, digest = RELEASED[kind]
    settings = {"chat_template": "A", "add_bos_token": True}
    files = llama_repo(CONFIG | changes, tokenizer=tokenizer_json(kind), tokenizer_config=settings)
    assert hashlib.sha256(convert(files).read_bytes()).hexdigest()[:16] == digest


def test_every_end_id_ends_generation(convert):
    files = llama_repo(
        generation_config={"eos_token_id": [2, 4, 5]},
        tokenizer_config={"eos_token": {"content": "<halt>"}},
    )
    with load(convert(files), vocab_only=True) as model:
        vocab = llama_cpp.llama_model_get_vocab(model.model)
        assert [i for i in range(288) if llama_cpp.llama_vocab_is_eog(vocab, i)] == [2, 3, 4, 5]
        assert model.token_eos() == 3


@pytest.mark.parametrize(
    ("in_processor", "setting", "expected"),
    [(True, None, True), (False, None, False), (True, False, False), (False, True, True)],
)
def test_add_bos(convert, in_processor, setting, expected):
    single = [{"SpecialToken": {"id": "<go>"}}] * in_processor + [{"Sequence": {"id": "A"}}]
    steps = [{"type": "ByteLevel"}, {"type": "TemplateProcessing", "single": single}]
    tokenizer = tokenizer_json() | {"post_processor": {"type": "Sequence", "processors": steps}}
    path = convert(llama_repo(tokenizer=tokenizer, tokenizer_config={"add_bos_token": setting}))
    metadata = check_model(path).metadata
    assert metadata["tokenizer.ggml.add_bos_token"] is expected
    assert metadata["tokenizer.ggml.add_eos_token"] is False


@pytest.mark.parametrize(
    ("setting", "files", "expected"),
    [
        ("A", {}, "A"),
        ([{"name": "rag", "template": "A"}, {"name": "default", "template": "B"}], {}, "B"),
        ("A", {"chat_template.jinja": "Ç".encode()}, "Ç"),
        (None, {}, None),
    ],
)
def test_chat_template(convert, setting, files, expected):
    path = convert(llama_repo(tokenizer_config={"chat_template": setting}) | files)
    assert check_model(path).metadata.get("tokenizer.chat_template") == expected


def config_with(**changes):
    return {"config.json": json.dumps(CONFIG | changes).encode()}


def tokenizer_with(**changes):
    return {"tokenizer.json": json.dumps(tokenizer_json() | changes).encode()}


def weights_with(changes):
    return {"model.safetensors": safetensors(WEIGHTS | changes)}


REFUSALS = {
    "Phi3ForCausalLM.*Qwen3": config_with(model_type="phi3", architectures=["Phi3ForCausalLM"]),
    "LlamaForTokenClassification": config_with(architectures=["LlamaForTokenClassification"]),
    "already quantized, with awq": config_with(quantization_config={"quant_method": "awq"}),
    'hidden_act is "gelu"': config_with(hidden_act="gelu"),
    "hidden_size": config_with(hidden_size=-1),
    "head counts": config_with(num_key_value_heads=3),
    "rope scaling is dynamic": config_with(rope_scaling={"type": "dynamic", "factor": 2}),
    "lacks a factor": config_with(rope_scaling={"type": "yarn"}),
    "sets beta": config_with(rope_scaling=YARN | {"beta_fast": 8}),
    "part of each head": config_with(partial_rotary_factor=0.5),
    "does not fit its 100 embeddings": config_with(vocab_size=100),
    "names 0 end-of-generation": config_with(eos_token_id=None),
    "names 7 end-of-generation": config_with(eos_token_id=list(range(7))),
    "lack model.layers.2": config_with(num_hidden_layers=3),
    "Llama lacks, such as layers.1": config_with(num_hidden_layers=1),
    r"shape \(96, 64\)": config_with(intermediate_size=32),
    "config.json is not understood": {"config.json": b"<html>"},
    r"tokenizer \(Whitespace\)": tokenizer_with(pre_tokenizer={"type": "Whitespace"}),
    r"tokenizer \(NFC, Digits": tokenizer_with(normalizer={"type": "NFC"}),
    "two ids": tokenizer_with(added_tokens=[{"id": 280, "content": "ab"}]),
    "sets lstrip": tokenizer_with(added_tokens=[{"id": 1, "content": "<go>", "lstrip": True}]),
    "is cut off": {"model.safetensors": safetensors(WEIGHTS)[:-1]},
    "is not safetensors": {"model.safetensors": b"<!doctype html>"},
    "git-lfs": {"model.safetensors": b"version https://git-lfs.github.com/spec/v1"},
    "as I32": {"model.safetensors": safetensors(WEIGHTS, "I32")},
    "NaN": weights_with({"model.norm.weight": np.full(64, np.nan, np.float32)}),
}


@pytest.mark.parametrize("cause", REFUSALS)
def test_refusals_name_the_cause_and_the_way_out(convert, tmp_path, cause):
    with pytest.raises(SlotwiseError, match=f"{cause}.*(-GGUF|Download it|transformers)") as caught:
        convert(llama_repo() | REFUSALS[cause])
    assert caught.value.code == ErrorCode.BAD_MODEL
    assert {path.suffix for path in tmp_path.glob("out/*")} <= {".lock"}


def test_an_interrupted_conversion_leaves_nothing_and_the_next_is_whole(convert, tmp_path):
    def interrupt(what, done, total):
        if done > total / 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        convert(llama_repo(), interrupt)
    assert {path.suffix for path in tmp_path.glob("out/*")} <= {".lock"}

    (tmp_path / "out/tiny-Q8_0.partial").write_bytes(b"left by a killed process")
    reports = []
    path = convert(llama_repo(), lambda *report: reports.append(report))
    values = sum(weight.size for weight in WEIGHTS.values())
    assert check_model(path).parameter_count == values
    assert reports[-1] == ("Converting tiny to Q8_0", 2 * values, 2 * values)
    assert not list(tmp_path.glob("out/*.partial"))
