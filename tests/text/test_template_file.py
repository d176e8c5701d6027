import json

import pytest

from slotwise import SlotwiseError
from slotwise.text.template_file import MAX_TEMPLATE_BYTES, read_template

TEMPLATE = "{% for message in messages %}\n«{{ message.content }}»\n{% endfor %}\n"
NAMED = [{"name": "tool_use", "template": "x"}, {"name": "default", "template": TEMPLATE}]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("t.jinja", TEMPLATE),
        ("t.txt", "\ufeff" + TEMPLATE.replace("\n", "\r\n")),
        ("chat_template.json", "\ufeff" + json.dumps({"chat_template": TEMPLATE})),
        ("tokenizer_config", json.dumps({"bos_token": {}, "chat_template": NAMED}, indent=2)),
    ],
)
def test_every_way_to_save_it_reads_alike(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    assert read_template(tmp_path / name) == TEMPLATE


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("t", None, "No such file"),
        ("t", b" \n", "is empty"),
        ("t", TEMPLATE.encode("utf-16"), "not UTF-8"),
        ("t", b"Hello\n{{ .Prompt }}", "not a Jinja template.*line 2"),
        ("t", b"chatml", "leaves out the user's message"),
        ("t", b"{{ raise_exception('Never') }}", "cannot render.*Never"),
        ("t", TEMPLATE.encode() + b" " * MAX_TEMPLATE_BYTES, "too large"),
        ("t.json", b'{"bos_token": "<s>"}', "has no default chat_template"),
        ("t.json", b'{"chat_template": ', "not understood"),
    ],
    ids=range(9),
)
def test_a_file_that_cannot_work_is_refused_at_once(tmp_path, name, data, cause):
    if data:
        (tmp_path / name).write_bytes(data)
    with pytest.raises(SlotwiseError, match=cause) as caught:
        read_template(tmp_path / name)
    assert caught.value.field == "chat_template"
