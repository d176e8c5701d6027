import sys

import llama_cpp
import numpy as np
import pytest

from slotwise.models import quantize
from slotwise.models.download import download
from slotwise.models.header import check_model
from slotwise.models.installed import find, installed
from slotwise.models.names import CONVERTED_QUANTS, parse_hub_name
from slotwise.models.progress import no_progress
from slotwise.models.resolve import resolve
from slotwise_protocol.errors import SlotwiseError
from tests.models.files import CONFIG, llama_repo, llama_weights, write_files
from tests.models.reference import reference_logits

# The rows of a K-quant come in blocks of 256.
WIDE = CONFIG | {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1}


def stored(tmp_path):
    return sorted(path.name for path in tmp_path.glob("slotwise/v1/converted/**/*.*"))


def test_a_repo_is_quantized_and_nothing_large_is_left(hub, tmp_path):
    hub.publish("org/m", llama_repo(WIDE))
    reports = []
    path = download(parse_hub_name("org/m:q4_k_m"), lambda *report: reports.append(report))
    header = check_model(path)
    assert {tensor.type for tensor in header.tensors} == {"F32", "Q4_K", "Q6_K"}
    assert header.metadata["general.name"] == "m"
    assert stored(tmp_path) == ["m-Q4_K_M.gguf", "m-Q4_K_M.lock", "m-Q4_K_M.slotwise.json"]
    assert len({done for what, done, _ in reports if what == "Quantizing m to Q4_K_M"}) > 5
    assert [model.name for model in installed()] == ["org/m:Q4_K_M"]
    assert find("org/m") is None

    tokens = list(range(40))
    model = llama_cpp.Llama(
        str(path), n_threads=1, n_threads_batch=1, logits_all=True, verbose=False
    )
    model.eval(tokens)
    expected = reference_logits(WIDE, llama_weights(WIDE), tokens)
    assert np.corrcoef(model.scores[:40].ravel(), expected.ravel())[0, 1] > 0.8
    model.close()


def test_a_folder_takes_a_quant_too(tmp_path, monkeypatch):
    folder = write_files(tmp_path / "tuned", llama_repo())
    path = resolve(f"{folder}:f16")
    assert path.name == "tuned-F16.gguf"
    assert {tensor.type for tensor in check_model(path).tensors} == {"F16", "F32"}
    assert resolve(f"{path.parent}:F16") == path
    monkeypatch.chdir(tmp_path.parent)
    assert resolve(f"{tmp_path.name}/tuned:F16") == path  # It has the form of a repo's name.
    with pytest.raises(SlotwiseError, match=r"cannot make IQ1_S.*Q4_K_M"):
        resolve(f"{folder}:IQ1_S")


def test_a_failure_leaves_nothing_behind(hub, tmp_path, monkeypatch):
    script = "import sys; open(sys.argv[2], 'w').close(); sys.exit('no space left')"
    monkeypatch.setattr(quantize, "QUANTIZER_COMMAND", [sys.executable, "-c", script])
    hub.publish("org/m", llama_repo())
    with pytest.raises(SlotwiseError, match="could not be quantized to Q4_0: no space left"):
        download(parse_hub_name("org/m:Q4_0"), no_progress)
    assert (stored(tmp_path), installed()) == (["m-Q4_0.lock"], [])


def test_libllama_knows_every_quant_on_offer():
    assert [q for q in CONVERTED_QUANTS if not hasattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{q}")] == []
