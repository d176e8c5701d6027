"""Rearranges a chat's turns, for templates that refuse or drop some."""

from collections.abc import Sequence
from itertools import groupby

from msgspec.structs import replace

from slotwise_protocol.request import Message


def developers_as_system(messages: Sequence[Message]) -> list[Message]:
    return [replace(each, role="system") if each.role == "developer" else each for each in messages]


def one_system_first(messages: Sequence[Message]) -> list[Message]:
    systems = [each for each in messages if each.role == "system"]
    return joined(systems) + [each for each in messages if each.role != "system"]


def system_in_user_turn(messages: Sequence[Message]) -> list[Message]:
    first, *rest = one_system_first(messages)
    if first.role != "system":
        return [first, *rest]
    return joined([replace(first, role="user"), *rest[:1]]) + rest[1:]


def joined(messages: Sequence[Message]) -> list[Message]:
    """Makes one message of several in a row from one role. Calls and their results stay apart."""
    result: list[Message] = []
    for role, group in groupby(messages, lambda each: "tool" if each.tool_calls else each.role):
        *earlier, last = group
        if role == "tool" or not earlier:
            result += [*earlier, last]
        else:
            texts = [each.content for each in earlier if each.content]
            result.append(replace(last, content="\n\n".join([*texts, last.content])))
    return result
