import json
import pickle
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pytest
from msgspec import Struct

from slotwise import AnswerError, ErrorCode, PromptError, SlotwiseError
from slotwise.request.schemas import schema_text

Colour = Literal["red", "blue"]
# Random weights would as soon write white space as go on.
TERSE = {"logit_bias": dict.fromkeys(b" \t\r\n", -100), "max_tokens": 100, "seed": 1}


class Paint(Struct):
    colour: Colour


@dataclass
class Wall:
    paint: Paint
    dry: bool


class Picky(Paint):
    def __post_init__(self):
        assert self.colour == "red", "only red will do"


async def test_a_struct_and_a_dataclass_come_back_as_such(model):
    answer = await model.generate("hi", schema=Paint, **TERSE)
    assert answer.parsed == Paint(**json.loads(answer.text))
    assert pickle.loads(pickle.dumps(answer)) == answer
    async with model.stream("hi", schema=Wall, **TERSE) as deltas:
        value = json.loads("".join([delta.text async for delta in deltas]))
        assert (await deltas.answer()).parsed == Wall(Paint(**value["paint"]), value["dry"])


async def test_a_pydantic_model_runs_its_validators(model):
    pydantic = pytest.importorskip("pydantic")

    class Loud(pydantic.BaseModel):
        colour: Colour = pydantic.Field(alias="hue")

        @pydantic.field_validator("colour")
        @classmethod
        def shout(cls, colour):
            return colour.upper()

    answer = await model.generate("hi", schema=Loud, **TERSE)
    assert answer.parsed.colour == json.loads(answer.text)["hue"].upper()


async def test_a_dict_a_regex_and_choices(model):
    assert (await model.generate("hi", schema={"const": [1]}, **TERSE)).parsed == [1]
    assert (await model.generate("hi", schema={"type": "null"}, **TERSE)).parsed is None
    assert (await model.generate("hi", regex="a{3}", **TERSE)).parsed == "aaa"
    assert (await model.generate("hi", choices=["yes", "no"], **TERSE)).parsed in ("yes", "no")


async def test_a_choice_that_its_class_refuses_fails_alone(model):
    answer = await model.generate("hi", schema=Picky, n=16, temperature=50, min_p=0, **TERSE)
    good = [choice for choice in answer.choices if not choice.error]
    assert 0 < len(good) < 16 and all(choice.parsed == Picky("red") for choice in good)
    for choice in answer.choices:
        if choice.error:
            with pytest.raises(AnswerError, match="only red will do"):
                _ = choice.parsed


async def test_an_answer_that_was_cut_off_is_an_error_even_if_it_parses(model):
    schema = {"type": "integer", "minimum": 1000, "maximum": 9999}
    answer = await model.generate("hi", schema=schema, **TERSE | {"max_tokens": 2})
    assert 10 <= int(answer.text) <= 99
    with pytest.raises(AnswerError, match="cut off after 2 tokens"):
        _ = answer.parsed


class Tree(Struct):
    children: list["Tree"]


def test_a_class_allows_no_other_keys_and_may_be_recursive():
    schema = json.loads(schema_text(Tree))
    assert schema["properties"]["children"]["items"] == {"$ref": "#/$defs/Tree"}
    assert (
        schema["additionalProperties"] is schema["$defs"]["Tree"]["additionalProperties"] is False
    )


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"schema": Paint, "regex": "a"}, "regex: it cannot be used with schema"),
        ({"schema": object}, "schema: give a msgspec Struct"),
        ({"schema": "{}"}, "schema: give a msgspec Struct"),
        ({"choices": "yes"}, "choices: Expected `array`"),
        ({"max_token": 1}, "unknown field `max_token`"),
        ({"n": 0}, "n: Expected `int` >= 1"),
    ],
)
async def test_bad_keywords_are_refused_before_any_prompt_is_read(model, keywords, words):
    with pytest.raises(SlotwiseError, match=words):
        model.map(["hi"], **keywords)


async def test_tokens_are_those_that_generate_runs(model):
    ids = await model.tokenize("hi", system="be brief")
    assert (await model.detokenize(ids)).count("system\nbe brief") == 1
    assert await model.tokenize("hi", raw=True) == list(b"hi")
    options = {"max_tokens": 5, "seed": 1}
    by_text = await model.generate("hi", system="be brief", **options)
    assert by_text.choices == (await model.generate(ids, **options)).choices


async def test_scores_come_with_each_token(model):
    answer = await model.generate("hi", logprobs=2, temperature=0, max_tokens=3, ignore_eos=True)
    (choice,) = answer.choices
    assert [score.top[0].token for score in choice.scores] == choice.tokens
    assert all(score.top[1].logprob < score.chosen.logprob < 0 for score in choice.scores)


async def test_embeddings_are_rows_of_unit_length(model):
    vectors = await model.embed(f"text {i}" for i in range(300))
    assert vectors.shape == (300, 64)
    assert np.allclose(np.linalg.norm(vectors, axis=1), 1, atol=1e-5)
    plain = await model.embed("text 299", normalize=False)
    assert np.allclose(plain / np.linalg.norm(plain), vectors[299], atol=2e-3)
    with pytest.raises(PromptError) as refusal:
        await model.embed(["a", "a" * 9], window=8)
    assert (refusal.value.position, refusal.value.code) == (1, ErrorCode.CONTEXT_LENGTH_EXCEEDED)
