"""Every spelling of a constraint reaches the runner. The model alone writes noise."""

import json
import re
from typing import Literal

import ollama
import openai
import pydantic
import pytest

from tests.server import serving

MODEL = "tiny-llama"
HI = [{"role": "user", "content": "Hi"}]


class Pet(pydantic.BaseModel):
    """Its properties are out of alphabetical order."""

    model_config = pydantic.ConfigDict(extra="forbid")
    tame: bool
    kind: Literal["cat", "owl"]


SCHEMA = Pet.model_json_schema()
PET = r'\s*\{\s*"tame"\s*:\s*(true|false)\s*,\s*"kind"\s*:\s*"(cat|owl)"\s*\}\s*'


@pytest.fixture(scope="module")
def server(tiny_model):
    with serving(tiny_model(), "--kv-tokens", 4096, "--slots", 4) as server:
        yield server
        assert server.metric("restarts") == 0


@pytest.fixture(scope="module")
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as client:
        yield client


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}}, PET),
        ({"response_format": {"type": "json_object", "schema": SCHEMA}}, PET),
        ({"json_schema": SCHEMA}, PET),
        ({"guided_json": json.dumps(SCHEMA)}, PET),
        ({"structured_outputs": {"json": SCHEMA}}, PET),
        ({"response_format": {"type": "json_object"}}, r"\s*\{\s*\}"),
        ({"structured_outputs": {"json_object": True}}, r"\s*\{\s*\}"),
        ({"guided_regex": "[0-9]{3}-x"}, "[0-9]{3}-x"),
        ({"structured_outputs": {"regex": "[0-9]{3}-x"}}, "[0-9]{3}-x"),
        ({"guided_choice": ["yes", "no"]}, "yes|no"),
        ({"structured_outputs": {"choice": ["yes", "no"]}}, "yes|no"),
    ],
)
def test_openai_s_spellings(client, fields, pattern):
    # The bias closes an object as soon as it may.
    body = fields | {"max_tokens": 200, "seed": 1, "logit_bias": {ord("}"): 100}}
    (choice,) = client.chat.completions.create(model=MODEL, messages=HI, extra_body=body).choices
    assert re.fullmatch(pattern, choice.message.content) and choice.finish_reason == "stop"
    chunks = client.completions.create(model=MODEL, prompt="Hi", stream=True, extra_body=body)
    assert re.fullmatch(pattern, "".join(chunk.choices[0].text for chunk in chunks))


def test_the_client_s_helpers_parse_answers_and_calls(client):
    fields = {"model": MODEL, "messages": HI, "n": 2, "max_tokens": 300, "seed": 1}
    whole = client.chat.completions.parse(**fields, response_format=Pet)
    with client.chat.completions.stream(**fields, response_format=Pet) as stream:
        choices = [*whole.choices, *stream.get_final_completion().choices]
    assert [type(choice.message.parsed) for choice in choices] == [Pet] * 4

    forced = {"type": "function", "function": {"name": "Pet"}}
    fields |= {"tools": [openai.pydantic_function_tool(Pet)], "tool_choice": forced}
    whole = client.chat.completions.parse(**fields)
    with client.chat.completions.stream(**fields) as stream:
        choices = [*whole.choices, *stream.get_final_completion().choices]
    functions = [choice.message.tool_calls[0].function for choice in choices]
    assert [type(function.parsed_arguments) for function in functions] == [Pet] * 4


def test_ollama_s_spellings(server):
    options = {"seed": 1, "num_predict": 200}
    with ollama.Client(server.url) as client:
        parts = client.chat(MODEL, HI, format=SCHEMA, options=options, stream=True)
        assert re.fullmatch(PET, "".join(part.message.content for part in parts))
        opening = client.generate(MODEL, "Hi", format="json", options=options).response
        assert re.match(r'\s*\{\s*["}]', opening)
        for fields, text in ({"regex": "a{3}"}, "aaa"), ({"choice": ["only"]}, "only"):
            assert client.generate(MODEL, "Hi", options=options | fields).response == text
            body = {"prompt": "Hi", "raw": True, "stream": False, **fields}
            assert (
                json.loads(server.request("POST", "/api/generate", body).data)["response"] == text
            )
