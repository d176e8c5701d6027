"""A Modelfile means the same in every front end. tests/api/test_ollama.py has HTTP's part."""

import json
from contextlib import closing

import pytest

import slotwise
from slotwise.jobs.journal import Journal
from slotwise.request.defaults import ModelDefaults
from slotwise.request.prompts import build_prompt
from slotwise_protocol.errors import ErrorCode, SlotwiseError
from slotwise_protocol.request import Chat, Message, Text
from tests.cli import command
from tests.ollama_store import add_model

EXAMPLES = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Arr"}]
PARAMETERS = {"num_predict": 5, "num_ctx": 200, "temperature": 0, "ignore_eos": True}
# Each turn is its role and text in bytes, two control tokens and two line breaks.
PROMPT_TOKENS = len("systemBe a pirate.userHiassistantArruserq") + 4 * 4 + len("<assistant\n")


@pytest.fixture
def store(tiny_model, tmp_path, monkeypatch):
    store = tmp_path / "store"
    layers = {"system": "Be a pirate.", "params": PARAMETERS, "messages": EXAMPLES}
    add_model(store, "pirate", tiny_model(), **layers)
    monkeypatch.setenv("OLLAMA_MODELS", str(store))
    return store


def test_python(store):
    with slotwise.open("pirate", threads=1, kv_tokens=512) as model:
        answer = model.generate("q")
        assert (answer.prompt_tokens, answer.completion_tokens) == (PROMPT_TOKENS, 5)
        assert "system\nOther" in model.detokenize(model.tokenize("q", system="Other"))
        raw = model.generate("q", raw=True, max_tokens=2)
        assert (raw.prompt_tokens, raw.completion_tokens) == (1, 2)
        with pytest.raises(SlotwiseError, match="length is 200 tokens"):
            model.embed("q" * 300)


def test_run(store):
    assert command.slotwise("run", "pirate", "q", *command.SAY_A).stdout == b"AAAAA\n"


def test_a_job_keeps_the_defaults_that_it_began_with(store, tiny_model, tmp_path):
    source = command.write_rows(tmp_path / "in.jsonl", [{"prompt": "q"}] * 3)
    add_model(store, "changed", tiny_model(), system="Be brief.", params={"num_predict": 2})
    output = tmp_path / "out.jsonl"

    def counts(name, *flags):
        done = command.slotwise("batch", name, source, "-o", output, *flags)
        assert done.returncode == 0, done.stderr
        usage = command.read_rows(output)[-1]["usage"]
        return usage["prompt_tokens"], usage["completion_tokens"]

    assert counts("pirate", "--limit", 1) == (PROMPT_TOKENS, 5)
    assert counts("changed", "--limit", 2, "--max-tokens", 7) == (PROMPT_TOKENS, 7)

    # As 0.1.0 left a journal, which applied no Modelfile.
    with closing(Journal.find(tmp_path / "out.jsonl.journal")) as journal:
        settings = json.loads(journal.state.settings)
        del settings["defaults"], settings["version"]
        journal.state.settings = json.dumps(settings)
        journal.save_state()
    assert counts("pirate") == (len("userq") + 4 + len("<assistant\n"), 7)


def test_text_is_not_sent_bare_to_a_model_whose_template_is_only_in_its_modelfile():
    defaults = ModelDefaults(system="S", needs_template=True)
    assert build_prompt("q", defaults) == Chat([Message("system", "S"), Message("user", "q")])
    assert build_prompt("q", defaults, has_template=False, raw=True) == Text("q")
    with pytest.raises(SlotwiseError) as refused:
        build_prompt("q", defaults, has_template=False)
    assert refused.value.code == ErrorCode.TEMPLATE_ERROR
