import random
import threading
from concurrent.futures import ThreadPoolExecutor

import llama_cpp
import pytest

from slotwise.engine.backend import TooManyTokens
from slotwise.llama import tokenizer as tokenizer_module
from slotwise.llama.model import LlamaModel
from slotwise.llama.tokenizer import LlamaTokenizer
from slotwise.settings import Settings
from slotwise_protocol.errors import ErrorCode, SlotwiseError
from tests import tiny_models
from tests.llama.vocabularies import BOS, FRAME, IM_END, THINK, UNK, load_vocabulary

KINDS = {
    "sentencepiece": {},
    "no space prefix": {"add_space_prefix": False},
    "tokens that swallow space": {"name": "phi-3"},
    "bpe": {"kind": "gpt2", "pre": "gemma4"},
    "bpe with a first space": {
        "kind": "gpt2",
        "pre": "gemma4",
        "metaspace.prepend_scheme": "first",
    },
}
FRAGMENTS = ["<s>", "<unk>", "<|im_end|>", "<think>", "<|", "im_end|>", " ", "\n", "the", "é😀\0"]


@pytest.fixture(scope="module")
def tokenizer(tiny_model):
    model = LlamaModel(tiny_model(), Settings())
    yield LlamaTokenizer(model.pointer)
    model.close()


@pytest.fixture
def load(tmp_path):
    return lambda **kwargs: load_vocabulary(tmp_path / "vocabulary.gguf", **kwargs)


def native(model, text, read_controls=True):
    data = text.encode()
    ids = (llama_cpp.llama_token * (3 * len(data) + 3))()
    vocab = llama_cpp.llama_model_get_vocab(model)
    count = llama_cpp.llama_tokenize(vocab, data, len(data), ids, len(ids), False, read_controls)
    return ids[:count]


def random_texts():
    rng = random.Random(0)
    return ["".join(rng.choices(FRAGMENTS, k=rng.randrange(12))) for _ in range(300)]


def refusal(call, *args):
    with pytest.raises(SlotwiseError) as caught:
        call(*args)
    assert caught.value.code == ErrorCode.INVALID_REQUEST
    return caught.value.message


def test_describes_the_vocabulary(tokenizer):
    assert tokenizer.size == tiny_models.VOCABULARY
    assert tokenizer.end_tokens == {tiny_models.IM_END, tiny_models.END_OF_TEXT}
    assert (tokenizer.bos_token, tokenizer.eos_token) == ("<|endoftext|>", "<|im_end|>")
    assert tokenizer.suppressed == ()


def test_suppressed_tokens_are_within_the_vocabulary(load):
    assert LlamaTokenizer(load(suppress_tokens=[5, 9, 70_000])).suppressed == (5, 9)


def test_a_model_without_a_tokenizer_is_refused(load):
    with pytest.raises(SlotwiseError, match="has no tokenizer"):
        LlamaTokenizer(load(kind="none"))


def test_pieces_are_bytes_and_control_tokens_have_none(tokenizer, load):
    assert b"".join(map(tokenizer.piece, range(tokenizer.size))) == bytes(range(256))
    pieces = map(LlamaTokenizer(load()).piece, [UNK, BOS, IM_END, THINK])
    assert list(pieces) == [b"", b"", b"", b"<think>"]


def test_text_survives_a_round_trip(tokenizer):
    text = "a\0b <|im_end|> é😀 ."
    ids = tokenizer.encode(text)
    assert ids == [*b"a\0b ", tiny_models.IM_END, *" é😀 .".encode()]
    assert tokenizer.decode(ids) == text
    assert tokenizer.decode([0xF0, 0x9F]) == "\N{REPLACEMENT CHARACTER}"


@pytest.mark.parametrize("kind", KINDS)
def test_encoding_equals_libllama_on_the_whole_text(load, kind):
    model = load(**KINDS[kind])
    tokenizer = LlamaTokenizer(model)
    for text in random_texts():
        assert tokenizer.encode(text) == native(model, text), repr(text)
    assert tokenizer.decode(tokenizer.encode("the a")) == "the a"


@pytest.mark.parametrize("kind", ["sentencepiece", "tokens that swallow space", "bpe"])
def test_escaped_text_equals_libllama_with_control_tokens_off(load, kind):
    model = load(**KINDS[kind])
    tokenizer = LlamaTokenizer(model)
    for text in random_texts():
        assert tokenizer.encode(tokenizer.escape(text)) == native(model, text, False), repr(text)


def test_a_user_defined_token_that_frames_turns_is_escaped_too(load):
    tokenizer = LlamaTokenizer(load(**KINDS["bpe"]))
    assert tokenizer.encode("<|frame|><think>") == [FRAME, THINK]
    ids = tokenizer.encode(tokenizer.escape("<|frame|><think>"))
    assert FRAME not in ids
    assert ids[-1] == THINK
    assert tokenizer.decode(ids) == "<|frame|><think>"


def test_bos_is_added_as_the_model_asks_and_never_doubled(tokenizer, load):
    assert tokenizer.encode("a", add_bos=True) == [ord("a")]
    asking = LlamaTokenizer(load())
    plain = asking.encode("the")
    assert asking.encode("the", add_bos=True) == [BOS, *plain]
    assert asking.encode("<s>the", add_bos=True) == [BOS, *plain]


@pytest.mark.parametrize("token", [-1, tiny_models.VOCABULARY, 2**31 - 1])
def test_ids_outside_the_vocabulary_are_refused(tokenizer, token):
    assert refusal(tokenizer.decode, [1, token]).startswith(f"ids: token {token} is outside")


def test_decoding_has_a_size_limit(tokenizer, monkeypatch):
    monkeypatch.setattr(tokenizer_module, "MAX_PROMPT_BYTES", 100)
    assert "more than 100 bytes" in refusal(tokenizer.decode, [tiny_models.IM_END] * 11)


def test_a_character_that_the_vocabulary_cannot_spell_is_refused(load):
    tokenizer = LlamaTokenizer(load(without_bytes=(0, 0xC3, ord("t"))))
    assert tokenizer.decode(tokenizer.encode("thé")) == "thé"
    assert "U+00FC" in refusal(tokenizer.encode, "über")
    assert "U+0000" in refusal(tokenizer.encode, "a\0")


@pytest.mark.parametrize("kind", KINDS)
def test_chunks_of_prose_change_no_token(load, kind, monkeypatch):
    monkeypatch.setattr(tokenizer_module, "CHUNK_CHARACTERS", 64)
    model = load(**KINDS[kind])
    text = "the heat at a tea,  the hat\n\n" * 50
    assert LlamaTokenizer(model).encode(text) == native(model, text)


def test_a_run_that_would_overflow_the_stack_is_tokenized(load):
    tokenizer = LlamaTokenizer(load(kind="gpt2", pre="deepseek-v3"))
    run = 3 * tokenizer_module.CHUNK_CHARACTERS
    # Less than the run would need in one piece.
    usual = threading.stack_size(160 << 20)
    try:
        with ThreadPoolExecutor(1) as thread:
            ids = thread.submit(tokenizer.encode, "a" * run).result()
    finally:
        threading.stack_size(usual)
    assert ids == tokenizer.encode("a") * run


@pytest.mark.parametrize(("splitter", "unit"), [("deepseek-llm", "\t"), ("superbpe", "²")])
def test_runs_that_take_quadratic_time_are_refused(load, tokenizer, splitter, unit):
    slow = LlamaTokenizer(load(kind="gpt2", pre=splitter))
    assert slow.encode(unit * 100 + "a")[-1:] == slow.encode("a")
    assert "the longest has 4,097" in refusal(slow.encode, unit * 4097)
    assert "the longest has 1,000" in refusal(slow.encode, (unit * 1000 + "a") * 20)
    assert tokenizer.encode(unit * 4097) == list(unit.encode() * 4097)


def test_a_text_that_cannot_fit_is_never_tokenized(tokenizer, monkeypatch):
    monkeypatch.delattr(llama_cpp, "llama_tokenize")
    with pytest.raises(TooManyTokens) as caught:
        tokenizer.encode("a" * 1_300_000, limit=4096)
    assert caught.value.at_least == 1_300_000 // len("<|endoftext|>")


def test_tokenizing_stops_once_a_long_text_is_over_the_limit(tokenizer):
    with pytest.raises(TooManyTokens) as caught:
        tokenizer.encode(("a" * 999 + "<|im_end|>") * 100, limit=10_000)
    assert caught.value.at_least == 10_999


def test_tokenizing_has_a_deadline(tokenizer, monkeypatch):
    monkeypatch.setattr(tokenizer_module, "ENCODE_LIMIT_S", -1)
    assert "to tokenize" in refusal(tokenizer.encode, "a")
