"""The formats of tool calls that slotwise knows, and which of them a template writes."""

# ruff: noqa: RUF001 (DeepSeek's tags have full-width bars)

from slotwise.text import channels
from slotwise.text.bare_strings import BareString
from slotwise.text.calls import CallFormat
from slotwise.text.gemma_arguments import GemmaSyntax
from slotwise.text.xml_arguments import TypedXmlSyntax, XmlSyntax

_NAME, _ARGUMENTS = '{"name": "', '", "arguments": '


def _glm(gap: str) -> CallFormat:
    syntax = XmlSyntax("<arg_key>", f"</arg_key>{gap}<arg_value>", BareString("</arg_value>"), gap)
    return CallFormat("<tool_call>", "", gap, "</tool_call>", gap + "<tool_call>", syntax=syntax)


def _function_tags(tag: str, padding: str) -> CallFormat:
    syntax = XmlSyntax("<parameter=", f">{padding}", BareString("</parameter>", padding))
    end = f"</function>\n</{tag}>"
    return CallFormat(f"<{tag}>", "\n<function=", ">\n", end, f"\n<{tag}>", syntax=syntax)


def _invoke_tags(block: str, prefix: str, syntax: XmlSyntax) -> CallFormat:
    """The trigger stops short of its `>`, as models write that and the line break as one token."""
    head, tail = f'\n<{prefix}invoke name="', f"</{prefix}invoke>"
    return CallFormat(f"<{block}", head, '">\n', tail, "", ">", f"\n</{block}>", syntax)


def _dsml(block: str, space: str = "") -> CallFormat:
    prefix = f"｜DSML｜{space}"
    value = BareString(f"</{prefix}parameter>")
    syntax = TypedXmlSyntax(f'<{prefix}parameter name="', '" string="', value)
    return _invoke_tags(prefix + block, prefix, syntax)


def _deepseek(before_name: str, before_arguments: str, after: str, between: str) -> CallFormat:
    # The distilled models have no token for the trigger, and often misspell it.
    aliases = tuple(f"<｜tool{space}calls{space}begin｜>" for space in ("_", " ", r"\_"))
    head, tail = f"<｜tool▁call▁begin｜>{before_name}", f"{after}<｜tool▁call▁end｜>"
    trigger, end = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"
    return CallFormat(trigger, head, before_arguments, tail, between, end=end, aliases=aliases)


def _json_list(trigger: str, end: str = "") -> CallFormat:
    return CallFormat(trigger, _NAME, _ARGUMENTS, "}", ", ", start="[", end=f"]{end}")


HERMES = CallFormat("<tool_call>", f"\n{_NAME}", _ARGUMENTS, "}\n</tool_call>", "\n<tool_call>")
# gpt-oss ends its turn with each call. `channels` has the other spellings of the trigger.
HARMONY = CallFormat(
    channels.RECIPIENT,
    ".",
    channels.MESSAGE,
    "",
    None,
    after_name=channels.AFTER_RECIPIENT,
    preamble=channels.PREAMBLE,
)
FORMATS = {
    "Hermes": HERMES,
    "Qwen3-Coder": _function_tags("tool_call", "\n"),
    "Seed-OSS": _function_tags("seed:tool_call", ""),
    "Mistral Nemo": _json_list("[TOOL_CALLS]"),
    "Mistral": CallFormat("[TOOL_CALLS]", "", "[ARGS]", "", "[TOOL_CALLS]"),
    "Llama 3": CallFormat("<|python_tag|>", _NAME, '", "parameters": ', "}", "; ", bare=True),
    "Gemma 4": CallFormat(
        "<|tool_call>", "call:", "", "<tool_call|>", "<|tool_call>", syntax=GemmaSyntax()
    ),
    "GLM 4.5": _glm("\n"),
    "GLM 4.7": _glm(""),
    "DeepSeek R1": _deepseek("function<｜tool▁sep｜>", "\n```json\n", "\n```", "\n"),
    "DeepSeek V3.1": _deepseek("", "<｜tool▁sep｜>", "", ""),
    "DeepSeek V3.2": _dsml("function_calls"),
    "DeepSeek V4": _dsml("tool_calls"),
    "DeepSeek V4.1": _dsml("calls", " "),
    "MiniMax M1": CallFormat(
        "<tool_calls>", f"\n{_NAME}", _ARGUMENTS, "}", "", end="\n</tool_calls>"
    ),
    "MiniMax M2": _invoke_tags(
        "minimax:tool_call", "", XmlSyntax('<parameter name="', '">', BareString("</parameter>"))
    ),
    "Nemotron Nano 2": _json_list("<TOOLCALL>", "</TOOLCALL>"),
    "Apriel": _json_list("<tool_calls>", "</tool_calls>"),
    # Its closing tag also ends the turn.
    "Apertus": CallFormat("<|tools_prefix|>", '{"', '": ', "}", ", ", start="[", end="]"),
    "Functionary 3.1": CallFormat("<function=", "", ">", "</function>", "<function="),
    "GigaChat 3.1": CallFormat("<|function_call|>", _NAME, _ARGUMENTS, "}", None),
}


def format_in(rendered: str, name: str, key: str, value: str) -> CallFormat | None:
    """The format in which a template wrote a call with this one argument."""
    if HARMONY.trigger + HARMONY.before_name + name in rendered:
        return HARMONY
    unspaced, alike = "".join(rendered.split()), []
    for each in FORMATS.values():
        opening = ("" if each.bare else each.trigger) + each.start + each.head(name)
        call = opening + each.syntax.write(key, value)
        if call + each.after_arguments in rendered:
            return each
        if "".join(call.split()) in unspaced:
            alike.append(each)
    return next(iter(alike), None)
