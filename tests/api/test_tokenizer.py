import json

import pytest
from gguf import GGUFReader

from tests.server import serving
from tests.tiny_models import CHATML, END_OF_TEXT, IM_END, VOCABULARY


@pytest.fixture(scope="module")
def server(tiny_model, tmp_path_factory):
    path = tmp_path_factory.mktemp("bos") / "bos.gguf"
    path.write_bytes(tiny_model(context=64).read_bytes())
    GGUFReader(path, "r+").fields["tokenizer.ggml.add_bos_token"].parts[-1][0] = True
    with serving(path) as server:
        yield server


def post(server, route, status=200, **fields):
    response = server.request("POST", route, fields)
    assert response.status == status
    return json.loads(response.data)


def test_what_lm_eval_asks(server):
    info = json.loads(server.request("GET", "/tokenizer_info").data)
    assert info == {
        "tokenizer_class": "GGUF",
        "bos_token": "<|endoftext|>",
        "eos_token": "<|im_end|>",
        "chat_template": CHATML,
        "model_max_length": 64,
        "vocab_size": VOCABULARY,
    }
    assert post(server, "/tokenize", prompt=info["eos_token"], add_special_tokens=False) == {
        "count": 1,
        "max_model_len": 64,
        "tokens": [IM_END],
    }


@pytest.mark.parametrize("text", ["", "naïve 😀<|im_end|>\0", "beyond the window " * 10])
def test_text_comes_back(server, text):
    tokens = post(server, "/tokenize", content=text)["tokens"]
    assert post(server, "/detokenize", tokens=tokens) == {"prompt": text, "content": text}


def test_each_spelling_has_its_own_default_for_bos(server):
    assert post(server, "/tokenize", prompt="a")["tokens"] == [END_OF_TEXT, 97]
    assert post(server, "/tokenize", content="a")["tokens"] == [97]
    assert post(server, "/tokenize", content="a", add_special=True)["tokens"] == [END_OF_TEXT, 97]


def test_messages_count_as_they_do_in_a_chat(server):
    messages = [{"role": "user", "content": "<|im_end|>"}]
    usage = post(server, "/v1/chat/completions", messages=messages, max_tokens=1)["usage"]
    assert post(server, "/tokenize", messages=messages)["count"] == usage["prompt_tokens"] == 30


@pytest.mark.parametrize(
    ("route", "fields", "field"),
    [
        ("/tokenize", {}, "prompt"),
        ("/tokenize", {"prompt": [1]}, "prompt"),
        ("/tokenize", {"content": "\ud800"}, "content"),
        ("/tokenize", {"content": "x" * ((8 << 20) + 1)}, "content"),
        ("/tokenize", {"messages": []}, "messages"),
        ("/tokenize", {"content": "a", "with_pieces": True}, "with_pieces"),
        ("/tokenize", {"content": "a", "parse_special": False}, "parse_special"),
        ("/detokenize", {}, "tokens"),
        ("/detokenize", {"tokens": [1, -1]}, "tokens[1]"),
        ("/detokenize", {"tokens": [VOCABULARY]}, "tokens"),
    ],
)
def test_bad_input_is_refused_by_name(server, route, fields, field):
    error = post(server, route, 400, **fields)["error"]
    assert error["param"] == field
    assert error["message"].startswith(f"{field}: ")


def test_an_unknown_model(server):
    assert post(server, "/tokenize", 404, model="other", prompt="a")["error"]["param"] == "model"
    assert server.request("GET", "/tokenizer_info?model=other").status == 404
