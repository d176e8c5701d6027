import pytest

from slotwise.jobs import jsonl
from slotwise.jobs.prompts import Prompter
from slotwise.jobs.recipe import Recipe
from slotwise.jobs.survey import survey
from slotwise_protocol.errors import SlotwiseError

CLEAN = '{"prompt": "café\u2028"}\n{"prompt": "b"}\n'


@pytest.fixture
def read(tmp_path):
    def read(data):
        path = tmp_path / "in.jsonl"
        path.write_bytes(data)
        with jsonl.open_jsonl(path) as rows:
            first = list(rows)
            assert list(rows) == first
            return first

    return read


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\n\ufeff"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "\n" + CLEAN.replace("\n", " \n\t\n"),
        CLEAN.rstrip("\n"),
    ],
)
def test_untidy_files_read_like_the_clean_one(read, text):
    rows = read(text.encode())
    assert rows == read(CLEAN.encode())
    assert [(row.position, row.broken) for row in rows] == [(1, None), (2, None)]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (CLEAN.encode("utf-16"), "not UTF-8"),
        (CLEAN.encode("utf-16-be"), "not UTF-8"),
        (b'[{"prompt": "a"}, {"prompt": "b"}]', "a JSON array"),
        (b'[\n{"prompt": "a"},\n{"prompt": "b"}\n]', "a JSON array"),
        (b'{\n  "prompt": "a"\n}', "one JSON object on each line"),
        (b"id,prompt\n1,a\n", "CSV"),
        (b"\n", "has no rows"),
        (b'{"question": "a"}', "the row has 'question'"),
    ],
)
def test_other_files_are_refused_with_the_cause(read, data, cause):
    with pytest.raises(SlotwiseError, match=cause):
        survey("in", read(data), None, Prompter(Recipe()), None)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"prompt": "caf\xe9"}', "not UTF-8"),
        (b'{"prompt": "a"} {"prompt": "b"}', "trailing characters"),
        (b"42", "not a JSON object"),
        (b'{"a":' * 5000, "broken JSON"),
        (b'{"prompt": "' + b"x" * 100_000 + b'"}', "over 30,000 characters"),
    ],
    ids=lambda value: value[:20],
)
def test_a_broken_line_is_one_row(read, monkeypatch, line, cause):
    monkeypatch.setattr(jsonl, "MAX_LINE_CHARS", 30_000)
    broken, good = read(line + b'\n{"prompt": "b"}')
    assert cause in broken.broken
    assert (good.position, bytes(good.columns["prompt"])) == (2, b'"b"')
