import pytest

from slotwise.api.catalog import ModelInfo


@pytest.mark.parametrize(
    ("template", "thinks"),
    [
        ("{{ text.split('</think>')[-1] }}", True),
        ("<|channel>thought", True),
        ("{% if enable_thinking %}<ponder>{% endif %}", False),
    ],
)
def test_thinking_is_offered_only_where_the_runner_takes_it(template, thinks):
    assert ("thinking" in ModelInfo(template=template).capabilities) is thinks
