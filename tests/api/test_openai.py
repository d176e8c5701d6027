import json
import socket
from concurrent.futures import ThreadPoolExecutor

import ollama
import openai
import pytest

from tests.server import serving
from tests.tiny_models import IM_END
from tests.waiting import block_until

# The client marks text completions as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

MODEL = "tiny-llama"
WINDOW = 4096
# What ChatML puts around one user's message.
FRAME_TOKENS = 19
ROUTES = {
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "Hi"}]},
    "/v1/completions": {"prompt": "Hi"},
}
LETTERS = {"logit_bias": {str(byte): 100 for byte in b"abcdefghijklmnop"}}


@pytest.fixture(scope="module")
def server(tiny_model):
    flags = "--slots", 4, "--kv-tokens", 8192, "--alias", "org/name:Q8_0"
    with serving(tiny_model(), *flags) as server:
        yield server
        assert server.metric("restarts") == 0


@pytest.fixture(scope="module")
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as client:
        yield client


def chat(client, content, stream=False, **fields):
    messages = [{"role": "user", "content": content}] if isinstance(content, str) else content
    fields = {"max_tokens": 8, "seed": 1, **LETTERS, **fields}
    return client.chat.completions.create(
        model=MODEL, messages=messages, stream=stream, extra_body=fields
    )


def complete(client, prompt, stream=False, **fields):
    fields = {"seed": 1, **LETTERS, **fields}
    return client.completions.create(model=MODEL, prompt=prompt, stream=stream, extra_body=fields)


def spelling(text):
    """Makes the model say this text over and over. No byte may be in it twice."""
    data = text.encode()
    bias = {str(byte): 100 - 12 * at for at, byte in enumerate(data)}
    penalty = {"repeat_penalty": 100, "repeat_last_n": len(data) - 1}
    return {"logit_bias": bias, "temperature": 0, **penalty}


def chunks(server, route, **fields):
    response = server.request("POST", route, ROUTES[route] | {"stream": True} | fields)
    assert (response.status, response.headers["Content-Type"]) == (200, "text/event-stream")
    *events, done, rest = response.data.decode().split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    return [json.loads(event.removeprefix("data: ")) for event in events]


def pieces(server, route, **fields):
    choices = [chunk["choices"][0] for chunk in chunks(server, route, **fields)]
    return [
        (c["delta"]["content"] if "delta" in c else c["text"], c["finish_reason"]) for c in choices
    ]


def texts_by_index(stream):
    texts = {}
    for chunk in stream:
        (choice,) = chunk.choices
        texts[choice.index] = texts.get(choice.index, "") + choice.text
    return [texts[index] for index in range(len(texts))]


def test_a_chat(client):
    reply = chat(client, "Hi", **spelling("word"), max_tokens=6)
    assert reply.to_dict() == {
        "id": reply.id,
        "object": "chat.completion",
        "created": reply.created,
        "model": MODEL,
        "choices": [
            {
                "index": 0,
                "message": {"role": "assistant", "content": "wordwo"},
                "logprobs": None,
                "finish_reason": "length",
            }
        ],
        "usage": {
            "prompt_tokens": FRAME_TOKENS + 2,
            "completion_tokens": 6,
            "total_tokens": FRAME_TOKENS + 8,
            "prompt_tokens_details": {"cached_tokens": 0},
        },
    }


def test_the_clients_stream_helper_rebuilds_every_choice(client):
    fields = {"messages": [{"role": "user", "content": "Hi"}], "n": 6, "max_tokens": 8, "seed": 1}
    whole = client.chat.completions.create(model=MODEL, **fields, **LETTERS)
    with client.chat.completions.stream(model=MODEL, **fields, **LETTERS) as stream:
        rebuilt = stream.until_done().current_completion_snapshot
    texts = [choice.message.content for choice in whole.choices]
    assert len(set(texts)) == 6
    assert [(c.message.role, c.message.content, c.finish_reason) for c in rebuilt.choices] == [
        ("assistant", text, "length") for text in texts
    ]
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (FRAME_TOKENS + 2, 48)


@pytest.mark.parametrize("route", ROUTES)
def test_a_chunk_has_no_choices_only_for_usage_that_was_asked_for(server, route):
    plain = chunks(server, route, max_tokens=3, **LETTERS)
    assert {(len(chunk["choices"]), "usage" in chunk) for chunk in plain} == {(1, False)}
    asked = {"stream_options": {"include_usage": True}}
    *rest, last = chunks(server, route, max_tokens=3, **LETTERS, **asked)
    assert {(chunk["id"], chunk["usage"]) for chunk in rest} == {(last["id"], None)}
    assert (last["choices"], last["usage"]["completion_tokens"]) == ([], 3)


@pytest.mark.parametrize("route", ROUTES)
def test_no_part_of_a_stop_string_is_streamed(server, route):
    fields = spelling("56, 7") | {"max_tokens": 5}
    assert pieces(server, route, **fields, stop="6, 7") == [("5", None), ("", "stop")]
    many = ["", *"abcdefghij", "6, 8"]
    assert pieces(server, route, **fields, stop=many) == [("5", None), ("6, 7", "length")]


@pytest.mark.parametrize("route", ROUTES)
def test_a_stop_token_ends_the_answer_without_its_text(server, route):
    fields = spelling("567") | {"max_tokens": 5, "stop_token_ids": [ord("6")]}
    assert pieces(server, route, **fields) == [("5", None), ("", "stop")]


@pytest.mark.parametrize("line_break", ["\x85", "\u2028", "\u2029", "\x1e"])
def test_no_line_break_is_streamed_raw(server, line_break):
    text = f"a{line_break}b"
    body = ROUTES["/v1/completions"] | {"guided_regex": text, "stream": True}
    lines = server.request("POST", "/v1/completions", body).data.decode().splitlines()
    events = [json.loads(line.removeprefix("data: ")) for line in lines[:-2] if line]
    assert "".join(event["choices"][0]["text"] for event in events) == text
    with ollama.Client(server.url) as client:
        parts = client.generate(MODEL, "Hi", stream=True, options={"regex": text})
        assert "".join(part.response for part in parts) == text


def test_with_no_temperature_every_seed_gives_the_same_choice(server):
    def answers(**temperature):
        found = set()
        for seed in range(12):
            sampling = {"seed": seed, **temperature}
            body = {"prompt": "Hi", "guided_choice": list("abcdefgh"), **sampling}
            ours = json.loads(server.request("POST", "/v1/completions", body).data)
            body = {"prompt": "Hi", "raw": True, "choice": list("abcdefgh"), "options": sampling}
            theirs = json.loads(
                server.request("POST", "/api/generate", body | {"stream": False}).data
            )
            found.add((ours["choices"][0]["text"], theirs["response"]))
        return [len(set(dialect)) for dialect in zip(*found, strict=True)]

    assert answers() == [1, 1]
    assert min(answers(temperature=50)) > 1


@pytest.mark.parametrize("route", ROUTES)
def test_an_emoji_cut_by_max_tokens_is_dropped(server, route):
    found = pieces(server, route, **spelling("😀"), max_tokens=7)
    # The first token has no text yet. It is sent all the same, unless the next ones overtake it.
    assert found[:-2] in ([], [("", None)])
    assert found[-2:] == [("😀", None), ("", "length")]


def test_the_end_token_stops_an_answer_unless_it_is_ignored(client):
    bias = {str(IM_END): 100, str(ord("x")): 50}
    (ended,) = chat(client, "Hi", logit_bias=bias).choices
    assert (ended.message.content, ended.finish_reason) == ("", "stop")
    (ignored,) = chat(client, "Hi", logit_bias=bias, ignore_eos=True).choices
    assert (ignored.message.content, ignored.finish_reason) == ("x" * 8, "length")


def test_parts_and_the_developer_role_come_to_the_same_prompt(client):
    parts = [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]
    messages = [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": parts, "name": "Ann"},
        {"role": "assistant", "content": "Well"},
    ]
    reply = chat(client, messages, cache_salt="parts")
    text = (
        "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\none\ntwo<|im_end|>\n"
        "<|im_start|>assistant\nWell"
    )
    raw = complete(client, text, max_tokens=8, cache_salt="parts")
    assert raw.usage.prompt_tokens == reply.usage.prompt_tokens
    assert raw.usage.prompt_tokens_details.cached_tokens == raw.usage.prompt_tokens - 1
    assert raw.choices[0].text == reply.choices[0].message.content


def test_every_form_of_prompt(client):
    one, two = (complete(client, text).choices[0].text for text in ("One", "Second"))
    assert len(one) == len(two) == 16 and one != two
    assert complete(client, list(b"One")).choices[0].text == one
    for prompts in ["One", "Second"], [list(b"One"), list(b"Second")]:
        reply = complete(client, prompts, n=2)
        texts = [choice.text for choice in reply.choices]
        assert [choice.index for choice in reply.choices] == [0, 1, 2, 3]
        assert texts[::2] == [one, two] and len(set(texts)) == 4
        assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (9, 64)
        assert texts_by_index(complete(client, prompts, stream=True, n=2)) == texts


def test_echo(client):
    fields = spelling("é") | {"echo": True, "n": 2, "max_tokens": 2}
    prompts, wanted = ["One", [*b"Two", IM_END]], ["Oneé"] * 2 + ["Two<|im_end|>é"] * 2
    assert [choice.text for choice in complete(client, prompts, **fields).choices] == wanted
    assert texts_by_index(complete(client, prompts, stream=True, **fields)) == wanted


@pytest.mark.parametrize("stream", [False, True])
def test_one_refused_prompt_refuses_and_cancels_the_rest(server, client, stream):
    before = server.metric("requests", outcome="cancelled")
    with pytest.raises(openai.BadRequestError) as refusal:
        complete(client, ["Hi"] * 50 + ["x" * WINDOW], stream=stream, max_tokens=-1)
    assert (refusal.value.code, refusal.value.param) == ("context_length_exceeded", "prompt[50]")
    assert server.metric("requests", outcome="cancelled") - before == 50
    block_until(lambda: server.metric("slots", state="running") == 0)


def test_defaults_and_other_spellings(client):
    def text(**fields):
        return (
            complete(client, "Hi", **{"logit_bias": {}, "ignore_eos": True} | fields)
            .choices[0]
            .text
        )

    default = text()
    assert default == text(temperature=1, top_p=1, min_p=0, top_k=40, max_tokens=16)
    assert default != text(top_k=0) == text(top_k=-1) == text(top_k=1000)
    assert default != text(repeat_penalty=0.1) == text(repetition_penalty=0.1)
    assert text(seed=-1) != text(seed=-1)
    assert text(logit_bias=[[ord("a"), 50], [ord("b"), False]]) == "a" * 16
    assert len(text(**LETTERS, n_predict=3)) == 3
    assert len(text(**LETTERS, n_predict=3, max_tokens=4, max_completion_tokens=5)) == 5
    assert len(text(**LETTERS, max_tokens=-1, num_ctx=40)) == 38


def test_prompts_around_the_window(client):
    reply = chat(client, "x" * (WINDOW - 1 - FRAME_TOKENS))
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (WINDOW - 1, 1)
    assert reply.choices[0].finish_reason == "length"
    for tokens, stream in (WINDOW, False), (WINDOW + 1, True):
        with pytest.raises(openai.BadRequestError) as refusal:
            chat(client, "x" * (tokens - FRAME_TOKENS), stream=stream)
        assert (refusal.value.code, refusal.value.param) == ("context_length_exceeded", "messages")
        assert refusal.value.body["message"].startswith(
            f"This model's maximum context length is {WINDOW} tokens, but the prompt has {tokens} "
        )


def test_truncation_and_shifts_are_reported(client):
    cut = chat(client, "x" * 100, num_ctx=64, truncate=True)
    assert (cut.usage.prompt_tokens, cut.usage.truncated_tokens) == (56, FRAME_TOKENS + 100 - 56)
    *_, last = chat(client, "x" * 100, stream=True, num_ctx=64, truncate=True)
    assert last.choices[0].truncated_tokens == cut.usage.truncated_tokens

    assert chat(client, "Hi", num_ctx=64, max_tokens=60).usage.completion_tokens == 43
    shifted = chat(client, "Hi", num_ctx=64, max_tokens=60, shift=True)
    assert (shifted.usage.completion_tokens, shifted.choices[0].shifts) == (60, 1)
    *_, last = chat(client, "Hi", stream=True, num_ctx=64, max_tokens=60, shift=True)
    assert last.choices[0].shifts == 1


def test_the_same_request_twice(client):
    usages = [chat(client, "x" * 81, cache_salt=salt).usage for salt in ("a", "a", "b")]
    assert [usage.prompt_tokens for usage in usages] == [100] * 3
    assert [usage.prompt_tokens_details.cached_tokens for usage in usages] == [0, 99, 0]


def test_four_questions_on_one_document_prefill_it_once(client):
    def ask(question):
        return chat(client, "d" * 2000 + question, cache_salt="document").usage

    with ThreadPoolExecutor(4) as threads:
        usages = list(threads.map(ask, "1234"))
    shared = len("?user\n") + 2000
    assert sorted(u.prompt_tokens_details.cached_tokens for u in usages) == [0] + [shared] * 3


def test_twenty_large_chats_at_once_all_finish(client):
    # Four of them are more than the pool.
    def ask(index):
        content = chr(ord("A") + index) * 2100
        if index % 2:
            (choice,) = chat(client, content, max_tokens=20).choices
            return len(choice.message.content), choice.finish_reason
        choices = [chunk.choices[0] for chunk in chat(client, content, stream=True, max_tokens=20)]
        return sum(len(choice.delta.content) for choice in choices), choices[-1].finish_reason

    with ThreadPoolExecutor(20) as threads:
        assert list(threads.map(ask, range(20))) == [(20, "length")] * 20


@pytest.mark.parametrize("route", ROUTES)
def test_a_reader_of_the_raw_socket_gets_a_length_and_an_end(server, route):
    body = json.dumps(ROUTES[route] | LETTERS | {"max_tokens": 2})
    head = f"POST {route.removeprefix('/v1')} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n"
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        connection.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
        headers, _, data = connection.makefile("rb").read().partition(b"\r\n\r\n")
    assert f"Content-Length: {len(data)}".encode() in headers.split(b"\r\n")
    assert b"x-ratelimit-limit-requests" in headers
    assert json.loads(data)["usage"]["completion_tokens"] == 2


def test_models(server, client):
    assert [model.id for model in client.models.list()] == [MODEL, "org/name:Q8_0"]
    assert client.models.retrieve("org/name:Q8_0").id == "org/name:Q8_0"
    assert json.loads(server.request("GET", "/v1/models/org/name:Q8_0").data)["object"] == "model"
    with pytest.raises(openai.NotFoundError) as refusal:
        client.models.retrieve("org/other")
    assert (refusal.value.code, refusal.value.param) == ("model_not_found", "model")
