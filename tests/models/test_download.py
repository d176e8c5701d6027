"""The child's work, run in this process for speed. test_resolve.py runs the real child."""

import shutil

import pytest
from huggingface_hub import constants, hf_hub_download, scan_cache_dir

from slotwise.models.download import download
from slotwise.models.header import check_model
from slotwise.models.installed import find, installed
from slotwise.models.names import parse_hub_name
from slotwise.models.progress import no_progress
from slotwise.models.resolve import resolve
from slotwise_protocol.errors import ErrorCode, SlotwiseError
from tests.hub import TOKEN
from tests.models.files import CONFIG, gguf_bytes, gguf_files, llama_repo, tokenizer_json

MODEL = {"m-Q4_K_M.gguf": gguf_bytes()}
SPLIT = {f"Q8_0/{name}": data for name, data in gguf_files("m-Q8_0", shards=3).items()}


def get(name):
    return download(parse_hub_name(name), no_progress)


def test_downloads_only_the_chosen_quant_with_all_its_shards(hub):
    hub.publish("Org/M", MODEL | SPLIT)
    path = get("hf.co/org/m:q8_0")
    assert hub.downloads == list(SPLIT)
    assert len(check_model(path).paths) == 3
    (model,) = installed()
    assert (model.name, model.path) == ("hf.co/Org/M:Q8_0", path)
    assert model.size_bytes == sum(map(len, SPLIT.values()))
    assert find("ORG/M:Q8_0") == model
    assert find("org/m") is None

    assert get("org/m").name == "m-Q4_K_M.gguf"
    assert find("org/m") == find("hf.co/org/m:latest") == find("org/m:q4_k_m") != model


@pytest.mark.parametrize(("access", "cause"), [("gated", "is gated"), ("private", "private")])
def test_a_closed_repo_says_how_to_log_in(hub, monkeypatch, access, cause):
    hub.publish("org/m", MODEL, access)
    with pytest.raises(SlotwiseError, match=f"{cause}.*hf auth login") as caught:
        get("org/m")
    assert caught.value.code == ErrorCode.MODEL_NOT_FOUND
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    assert get("org/m").read_bytes() == gguf_bytes()


def test_an_unreachable_hub_is_named(hub, monkeypatch):
    monkeypatch.setattr(hub.RequestHandlerClass, "do_GET", lambda handler: None)
    with pytest.raises(SlotwiseError, match=r"org/m could not be fetched.*connection"):
        get("org/m")


@pytest.mark.parametrize(
    ("files", "tag", "cause"),
    [
        (llama_repo(CONFIG | {"model_type": "gemma", "architectures": ["Gem"]}), "", "is Gem"),
        (llama_repo(tokenizer=tokenizer_json() | {"pre_tokenizer": None}), "", "its tokenizer"),
        (llama_repo(CONFIG | {"rope_scaling": {"type": "longrope"}}), "", "longrope"),
        (llama_repo(), ":IQ2_XS", "cannot make IQ2_XS"),
        ({"config.json": b"{}", "pytorch_model.bin": b"1"}, "", "save_pretrained"),
        ({"mmproj-F16.gguf": b"1"}, "", "neither a GGUF"),
        ({"adapter_config.json": b"{}", "adapter_model.safetensors": b"1"}, "", "--lora org/m"),
        (dict(list(SPLIT.items())[:2]), "", "lacks Q8_0/m-Q8_0-00003-of-00003.gguf"),
    ],
)
def test_refuses_before_downloading_weights(hub, files, tag, cause):
    hub.publish("org/m", files)
    with pytest.raises(SlotwiseError, match=cause):
        get(f"org/m{tag}")
    assert [file for file in hub.downloads if not file.endswith(".json")] == []


@pytest.mark.parametrize(("architecture", "cause"), [("clip", "projector"), ("dflash", "drafts")])
def test_a_bad_download_is_not_installed(hub, architecture, cause):
    hub.publish("org/m", {"m.gguf": gguf_bytes(architecture=architecture)})
    with pytest.raises(SlotwiseError, match=cause):
        get("org/m")
    assert installed() == []


def test_converts_again_only_when_the_model_changed(hub):
    files = llama_repo(shards=2)
    hub.publish("org/m", files)
    first = get("org/m")
    written_ns, digest = first.stat().st_mtime_ns, find("org/m").digest
    assert (get("org/m:Q8_0"), find("org/m").digest) == (first, digest)

    hub.publish("org/m", files | {"README.md": b"new"})
    assert (get("org/m"), first.stat().st_mtime_ns) == (first, written_ns)

    hub.publish("org/m", files | {"chat_template.jinja": b"new"})
    assert check_model(get("org/m")).metadata["tokenizer.chat_template"] == "new"
    assert find("org/m").digest != digest
    assert len(installed()) == 1


def test_pulling_repairs_a_damaged_download(hub):
    hub.publish("org/m", MODEL)
    path = get("org/m")
    whole = path.read_bytes()
    path.write_bytes(whole[:-40])
    with pytest.raises(SlotwiseError, match=r"cut off.*slotwise pull org/m:Q"):
        resolve("org/m")
    assert get("org/m").read_bytes() == whole


def test_a_model_with_a_deleted_shard_is_no_longer_installed(hub):
    hub.publish("org/m", SPLIT)
    check_model(get("org/m")).paths[2].unlink()
    assert (installed(), find("org/m")) == ([], None)


def test_a_model_is_listed_under_each_name_that_it_was_pulled_by(hub):
    hub.publish("org/m", MODEL | SPLIT)
    for name in ("hf.co/org/m", "org/m:q8_0", "hf.co/org/m:q8_0", "hf.co/org/m"):
        get(name)
    models = {model.name: model.path for model in installed()}
    assert set(models) == {"hf.co/org/m:latest", "org/m:Q8_0", "hf.co/org/m:Q8_0"}
    assert {name: find(name).path for name in models} == models

    hub.publish("org/m", SPLIT)
    latest = get("hf.co/org/m")
    assert {model.name: model.path for model in installed()}["hf.co/org/m:latest"] == latest


def test_every_revision_in_use_has_a_ref_so_that_pruning_spares_it(hub):
    def revisions():
        (repo,) = scan_cache_dir(constants.HF_HUB_CACHE).repos
        return {each.commit_hash: each.refs for each in repo.revisions}

    hub.publish("org/m", MODEL | SPLIT)
    old = get("org/m").parent.name
    hub.publish("org/m", MODEL | SPLIT | {"README.md": b"new"})
    get("org/m:Q8_0")
    assert revisions()[old]
    assert "main" in revisions()[hub.repos["org/m"].revision]
    get("org/m")
    assert not revisions()[old]


@pytest.mark.parametrize("files", [MODEL, llama_repo()], ids=["gguf", "converted"])
@pytest.mark.parametrize("has_ref", [True, False])
def test_offline_uses_what_another_tool_downloaded(hub, tmp_path, monkeypatch, files, has_ref):
    hub.publish("Org/M", files)
    for file in files:
        hf_hub_download("Org/M", file)
    if not has_ref:
        shutil.rmtree(tmp_path / "hf/hub/models--Org--M/refs")
    hub.requests.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert get("org/m") == find("org/m").path
    for name in ("org/m:Q1_0", "org/other"):
        with pytest.raises(SlotwiseError, match="HF_HUB_OFFLINE is set"):
            get(name)
    assert hub.requests == []


def test_a_model_made_from_part_of_a_repo_is_made_again_online(hub, monkeypatch):
    hub.publish("org/m", llama_repo() | {"chat_template.jinja": b"late"})
    for file in llama_repo():
        hf_hub_download("org/m", file)
    with monkeypatch.context() as patch:
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        get("org/m")
    assert check_model(get("org/m")).metadata["tokenizer.chat_template"] == "late"
