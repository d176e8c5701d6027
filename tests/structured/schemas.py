"""Schemas as pydantic, zod, OpenAPI and people write them."""

import datetime as dt
import uuid
from enum import Enum
from ipaddress import IPv4Address, IPv6Address
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, Field

Short = Annotated[str, Field(max_length=12)]


class Level(Enum):
    EASY, HARD = "easy", "très dur"


class Question(BaseModel):
    text: Short = Field(description="What is asked")
    level: Level
    options: list[Short] = Field(min_length=2, max_length=3)
    correct: int = Field(ge=0, lt=3)


class Quiz(BaseModel):
    title: Short
    questions: list[Question] = Field(min_length=1, max_length=2)


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = Field(default=9, gt=0, le=9)


class Dog(BaseModel):
    kind: Literal["dog", "puppy"] = "dog"
    lives: Short | None = None


class Owner(BaseModel):
    pet: Cat | Dog = Field(discriminator="kind")


class Tree(BaseModel):
    value: bool
    children: list["Tree"] = Field(default=[], max_length=2)


class Event(BaseModel):
    id: uuid.UUID
    day: dt.date
    at: dt.datetime
    lasts: dt.timedelta


class Host(BaseModel):
    v4: IPv4Address
    v6: IPv6Address
    root: Path


class Verdict(BaseModel):
    label: Literal["positive", "negative", "neutral"]
    confidence: float = Field(gt=0, lt=1)
    reason: Short | None


class Box(BaseModel):
    corner: tuple[Annotated[int, Field(ge=-90, le=90)], Annotated[float, Field(ge=-0.5, le=2.25)]]
    tag: tuple[Short, bool, None]


class Counts(BaseModel):
    by_word: dict[str, Annotated[int, Field(ge=0, le=99)]] = Field(max_length=2)


class Solution(BaseModel):
    steps: list[str] = Field(max_length=2)
    answer: int


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


def text(**keywords):
    return {"type": "string", **keywords}


def number(**keywords):
    return {"type": "number", **keywords}


MODELS = Quiz, Owner, Tree, Event, Host, Verdict, Box, Counts, Solution
SCHEMAS = {model.__name__: model.model_json_schema() for model in MODELS} | {
    "patterns": record(
        zip=text(pattern=r"^\d{5}(-\d{4})?$"),
        sku=text(pattern="^[A-Z]{2,3}-[0-9a-f]{4}$"),
        version=text(pattern=r"^v\d\.\d{1,2}$", minLength=5),
    ),
    "search": text(pattern="ab", maxLength=6),
    "quotes": record(path=text(pattern=r'^["\\/]{1,4}$'), note=text(enum=['a"b', "c\\d", "e\nf"])),
    "unicode": record(名前=text(minLength=2, maxLength=4), größe={"enum": ["😀", "ñ", "Ω"]}),
    "contact": record(email=text(format="email", maxLength=20), opens=text(format="time")),
    "link": record(url=text(format="uri", maxLength=20), host=text(format="hostname", maxLength=9)),
    "prices": record(
        cents={"type": "integer", "minimum": 5, "maximum": 500, "multipleOf": 5},
        rate=number(minimum=0.05, exclusiveMaximum=0.35),
        chill=number(exclusiveMinimum=-273.15, maximum=-1.5),
    ),
    "int64": record(id={"type": "integer", "format": "int64", "minimum": 0, "maximum": 2**63 - 1}),
    "zod": {
        "$schema": "http://json-schema.org/draft-07/schema#",
        **record(
            age={"type": "integer", "minimum": 1 - 2**53, "maximum": 2**53 - 1},
            pair={"type": "array", "items": [{"const": 1}, {"type": "null"}], "maxItems": 2},
        ),
        "additionalProperties": False,
    },
    "nullable": record(
        a={"type": ["boolean", "null"]}, b={"enum": [1, 2.5, None, [1], {"k": "v"}]}
    ),
    "either": {"oneOf": [text(maxLength=3), {"type": "boolean"}, record(ok={"const": True})]},
    "labelled": {"oneOf": [{"const": "r", "title": "Red"}, {"const": "g", "title": "Green"}]},
    "inherits": {
        "definitions": {"base": record(id={"type": "integer", "minimum": 1, "maximum": 20})},
        "allOf": [{"$ref": "#/definitions/base"}, record(name=text(maxLength=4))],
        "maxProperties": 2,
    },
    "openapi": {
        "$ref": "#/components/schemas/Pet",
        "components": {"schemas": {"Pet": record(born=text(format="date", example="2020-01-01"))}},
    },
    "expression": {
        "anyOf": [
            {"type": "integer", "minimum": 0, "maximum": 9},
            record(op={"enum": ["+", "*"]}, left={"$ref": "#"}, right={"$ref": "#"}),
        ]
    },
    "keywords as names": record(
        type={"const": "x"},
        format=text(maxLength=2),
        oneOf={"type": "null"},
        **{"not": {"enum": [0]}},
    ),
    "headers": {
        "type": "object",
        "patternProperties": {"^x-[a-z]{1,3}$": {"type": "boolean"}},
        "additionalProperties": False,
        "maxProperties": 2,
    },
    "matrix": {
        "type": "array",
        "minItems": 2,
        "maxItems": 2,
        "uniqueItems": False,
        "items": {"type": "array", "maxItems": 3, "items": {"enum": [0, 1]}},
        "x-note": {"not": "a keyword here"},
    },
}
