"""A cached conversion is whole and right, and has what its makers asked for."""

import shutil

import pytest

import slotwise
from slotwise.api.catalog import Catalog
from slotwise.models.header import check_model
from slotwise.models.installed import find
from slotwise.models.resolve import resolve
from slotwise.models.sampling import model_sampling
from slotwise_protocol.errors import SlotwiseError
from tests.models.files import CONFIG, llama_repo, llama_weights, safetensors, write_files
from tests.models.tiny_tokenizers import tokenizer_json

TIED = CONFIG | {"tie_word_embeddings": True}


def damage(path):
    path.write_bytes(path.read_bytes()[:-2048] + bytes(2048))


def as_released(path):
    """Earlier releases wrote the same bytes, and no note."""
    path.with_suffix(".slotwise.json").unlink()


@pytest.fixture(params=["repo", "folder"])
def publish(request, hub, tmp_path):
    def publish(files):
        hub.publish("org/tiny", files)
        return "org/tiny" if request.param == "repo" else str(write_files(tmp_path / "tiny", files))

    return publish


def test_a_damaged_file_is_made_again(publish, hub):
    name = publish(llama_repo())
    whole = (path := resolve(name)).read_bytes()
    damage(path)
    with pytest.raises(SlotwiseError, match="is damaged"):
        resolve(str(path))
    hub.requests.clear()
    assert resolve(name).read_bytes() == whole
    assert resolve(name, lambda *_: pytest.fail("converted once more")) == path
    assert hub.requests == []


def test_a_tied_llama_that_lost_its_head_is_made_again(publish, convert):
    trained = {"model.safetensors": safetensors(llama_weights(CONFIG))}
    path = resolve(name := publish(llama_repo(TIED) | trained))
    shutil.copyfile(convert(llama_repo(TIED)), path)
    as_released(path)
    assert "output.weight" in {tensor.name for tensor in check_model(resolve(name)).tensors}


async def test_without_its_source_an_old_file_opens_and_a_damaged_one_never_runs(hub, tmp_path):
    hub.publish("org/tiny", files := llama_repo())
    whole = (path := resolve("org/tiny")).read_bytes()
    shutil.rmtree(tmp_path / "hf")
    damage(path)
    with pytest.raises(SlotwiseError, match="is damaged"):  # a request downloads nothing
        await Catalog().identified(find("org/tiny"))
    assert resolve("org/tiny").read_bytes() == whole
    damage(path)
    await Catalog().identified(find("org/tiny"))
    assert path.read_bytes() == whole

    shutil.rmtree(tmp_path / "hf")
    as_released(path)
    hub.publish("org/tiny", files, "private")
    assert resolve("org/tiny").read_bytes() == whole


def test_sampling_comes_from_the_generation_config(convert):
    asked = {"temperature": 0.6, "top_k": -1, "top_p": 7, "min_p": None, "repetition_penalty": 1.1}
    found = model_sampling(convert(llama_repo(generation_config=asked)))
    assert found == {"temperature": 0.6, "top_k": 0, "repeat_penalty": 1.1, "repeat_last_n": -1}


def test_a_window_beyond_a_sliding_one_is_refused(convert):
    mistral = {"model_type": "mistral", "architectures": ["MistralForCausalLM"]}
    path = convert(llama_repo(CONFIG | mistral | {"sliding_window": 100}))
    with pytest.raises(SlotwiseError, match=r"ctx.*at most 100"):
        slotwise.load(path, ctx=101)
    with slotwise.open(path, ctx=100, threads=1) as model:
        assert model.info.window == 100


def test_tekken_is_known_by_its_tokens_whatever_pattern_its_file_gives(convert):
    tokenizer = tokenizer_json("llama-bpe")
    vocab, names = tokenizer["model"]["vocab"], {3: "[INST]", 4: "[/INST]"}
    tokenizer["model"]["vocab"] = {names.get(id, text): id for text, id in vocab.items()}
    tokenizer["added_tokens"] = [{"id": id, "content": text} for id, text in names.items()]
    header = check_model(convert(llama_repo(tokenizer=tokenizer)))
    assert header.metadata["tokenizer.ggml.pre"] == "tekken"
