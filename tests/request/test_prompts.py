"""Messages as every front end reads them."""

import msgspec
import pytest

from slotwise.request.prompts import ChatMessage, read_chat
from slotwise_protocol.errors import SlotwiseError
from slotwise_protocol.request import Message


@pytest.mark.parametrize("content", [{}, {"content": None}])
def test_only_an_answer_or_a_result_may_lack_content(content):
    def read(role):
        return read_chat([msgspec.convert({"role": role} | content, ChatMessage)]).messages

    for role in "assistant", "tool":
        assert read(role) == [Message(role, "")]
    for role in "user", "system", "developer":
        with pytest.raises(SlotwiseError, match='has no "content"'):
            read(role)
