"""A model advertises what a request then gets, and nothing else."""

import os
from pathlib import Path

import pytest

from slotwise import SlotwiseError
from slotwise.api.catalog import ModelInfo
from slotwise.models.header import check_model
from slotwise.text.chat import ChatFormat
from tests.structured.actors import TEMPLATES, WEATHER, ask
from tests.tiny_embedding_model import head_weights, write_tiny_bert

# Set it to a checkout of llama.cpp, and all of its templates are tried too.
UPSTREAM = os.environ.get("LLAMA_CPP_SOURCE")
UPSTREAM_TEMPLATES = sorted(Path(UPSTREAM).glob("models/templates/*.jinja")) if UPSTREAM else []


def advertised_and_taken(template):
    form, taken = ChatFormat(template, "<s>", "</s>"), ["completion"]
    for name, chat in ("tools", ask(tools=[WEATHER])), ("thinking", ask(think=True)):
        try:
            form.check(chat)
            form.check_arrival(chat)
            form.render(chat)
        except SlotwiseError:
            continue
        taken.append(name)
    return ModelInfo(template=template).capabilities, taken


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (TEMPLATES["harmony"], ["tools", "thinking"]),
        (TEMPLATES["gemma"], ["tools", "thinking"]),
        (TEMPLATES["deepseek"], ["tools"]),
        (TEMPLATES["plain"], ["tools"]),
        (TEMPLATES["plain"] + "{{ '<ponder>' if enable_thinking }}", ["tools"]),
        (TEMPLATES["foreign"], []),
        (TEMPLATES["foreign"] + "{# </think> #}", ["thinking"]),
        ("{{ raise_exception('no tools, no <think>') }}", []),
        ("", []),
    ],
    ids=range(9),
)
def test_tools_and_thinking_are_advertised_where_they_are_taken(template, expected):
    advertised, taken = advertised_and_taken(template)
    assert advertised == taken == ["completion", *expected]


@pytest.mark.parametrize("path", UPSTREAM_TEMPLATES, ids=lambda path: path.stem)
def test_so_they_are_on_llama_cpp_s_templates(path):
    advertised, taken = advertised_and_taken(path.read_text())
    assert advertised == taken


@pytest.mark.parametrize(
    ("pooling", "scores", "expected"),
    [("mean", False, "embedding"), ("rank", True, "rerank"), ("none", True, "rerank")],
)
def test_a_reranker_neither_embeds_nor_completes(tmp_path, pooling, scores, expected):
    head = head_weights() if scores else None
    path = write_tiny_bert(tmp_path / "bert.gguf", pooling=pooling, head=head)
    assert ModelInfo.of(check_model(path)).capabilities == [expected]
