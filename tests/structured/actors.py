"""Tiny models with templates for tools and thinking, and a way to put words in their mouths."""

# ruff: noqa: RUF001 (DeepSeek's tags have full-width bars)

import json
import pickle
import sys
from contextlib import asynccontextmanager
from itertools import count
from unittest.mock import patch

from gguf import GGUFWriter, TokenType

import slotwise
from slotwise_protocol.request import Chat, Message, Tool
from tests import tiny_models
from tests.structured import scripted_runner

_TURNS = """\
{%- if tools %}<|im_start|>tools:{{ tools | tojson }}<|im_end|>{% endif %}
{%- for m in messages %}<|im_start|>{{ m.role }}:{{ m.reasoning_content }}{{ m.content }}
{%- if m.tool_call_id %} for {{ m.tool_call_id }}{% endif %}
{%- for call in m.tool_calls %}{% set f = call.function %}CALL{% endfor %}<|im_end|>
{%- endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant:OPENING{% endif %}"""
_JSON = '{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}'


def template(call, opening=""):
    return _TURNS.replace("CALL", call).replace("OPENING", opening)


def _each(parameter):
    return "{% for key, value in f.arguments | items %}" + parameter + "{% endfor %}"


_VALUE = "{{ value if value is string else value | tojson }}"
# It takes the words beside a call for thinking, and shows one call in a message.
_HARMONY = """\
<|start|>system<|message|>Effort: {{ reasoning_effort }} {{ tools | tojson }}<|end|>
{%- for m in messages %}<|start|>{{ m.role }}
{%- if m.tool_calls %}{% set f = m.tool_calls[0].function %}
{%- if m.content or m.thinking %}<|channel|>analysis<|message|>{{ m.content or m.thinking }}
{{- '<|end|><|start|>assistant' }}{% endif %} to=functions.{{ f.name }}<|channel|>commentary
{{- ' json<|message|>' }}{{ f.arguments | tojson }}<|call|>
{%- else %}{{ '<|channel|>final' if m.role == 'assistant' }}<|message|>{{ m.content }}<|end|>
{%- endif %}{% endfor %}{{ '<|start|>assistant' if add_generation_prompt }}"""

TEMPLATES = {
    "harmony": _HARMONY,
    "gemma": template(
        "<|tool_call>call:{{ f.name }}{{ '{' }}"
        + _each('{{ key }}:<|"|>{{ value }}<|"|>')
        + "}<tool_call|>",
        "{{ '<|channel>thought\n<channel|>' if enable_thinking is false }}",
    ),
    "glm": template(
        "<tool_call>{{ f.name }}"
        + _each(f"<arg_key>{{{{ key }}}}</arg_key><arg_value>{_VALUE}</arg_value>")
        + "</tool_call>"
    ),
    "dsml": template(
        '<｜DSML｜tool_calls>\n<｜DSML｜invoke name="{{ f.name }}">\n'
        + _each(
            f'<｜DSML｜parameter name="{{{{ key }}}}" string="true">{_VALUE}</｜DSML｜parameter>'
        )
        + "\n</｜DSML｜invoke>\n</｜DSML｜tool_calls>"
    ),
    # It lists no tools, and takes a call's arguments only as text.
    "deepseek": template(
        "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>{{ f.name + '<｜tool▁sep｜>' + f.arguments }}"
        "<｜tool▁call▁end｜><｜tool▁calls▁end｜>"
    ).replace("if tools", "if false"),
    "hermes": template(
        f"<tool_call>\n{_JSON}\n</tool_call>",
        "{{ '<think>\n\n</think>\n\n' if enable_thinking is false }}",
    ),
    "xml": template(
        "<tool_call>\n<function={{ f.name }}>\n{% for key, value in f.arguments | items %}"
        "<parameter={{ key }}>\n{{ value }}\n</parameter>\n{% endfor %}</function>\n</tool_call>",
        "<think>\n",
    ),
    "llama": template(
        "{{ raise_exception('one call only') if not loop.first }}"
        + _JSON.replace('"arguments"', '"parameters"')
    ),
    "nemo": template(
        "{{ raise_exception('bad id') if call.id | length != 9 }}"
        "{{ '[TOOL_CALLS][' if loop.first else ', ' }}" + _JSON + "{{ ']' if loop.last }}"
    ),
    "mistral": template(
        "[TOOL_CALLS]{{ f.name }}[CALL_ID]{{ call.id }}[ARGS]{{ f.arguments | tojson }}",
        "{# [THINK] #}",
    ),
    "foreign": template("<invoke {{ f.name }}>{{ f.arguments }}</invoke>"),
    "plain": tiny_models.CHATML,
}

# Mistral's and Llama's tags are control tokens, and the others are text that tokens straddle.
CONTROLS = ("[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]", "<|python_tag|>")
WORDS = (">\n", '":{"', ">oops")
TOKENS = {
    text: token for token, text in enumerate((*tiny_models.CONTROL_TOKENS, *CONTROLS, *WORDS), 256)
}
SPELLINGS = [bytes([byte]) for byte in range(256)] + [text.encode() for text in TOKENS]
# Control tokens that only one model has. They follow the others.
OWN_CONTROLS = {
    "harmony": tuple(f"<|{x}|>" for x in "start end channel message constrain call return".split()),  # noqa: SIM905
    "gemma": ("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>'),
    "dsml": ("｜DSML｜",),
    "deepseek": tuple(
        f"<｜tool▁{x}｜>" for x in ("calls▁begin", "call▁begin", "sep", "call▁end", "calls▁end")
    ),
}

WEATHER = Tool(
    "weather",
    "Tells the weather.",
    json.dumps(
        {
            "type": "object",
            "properties": {
                "city": {"type": "string"},
                "days": {"type": "integer", "minimum": 1, "maximum": 9},
            },
            "required": ["city"],
        }
    ),
)
CLOCK = Tool("clock", parameters='{"type":"object","properties":{},"additionalProperties":false}')


def ask(**fields):
    return Chat([Message("user", "hi")], **fields)


def write_model(path, name):
    own = OWN_CONTROLS.get(name, ())
    spellings = [*CONTROLS, *(word.replace("\n", "Ċ") for word in WORDS), *own]
    kinds = [TokenType.CONTROL] * len(CONTROLS) + [TokenType.NORMAL] * len(WORDS)
    kinds += [TokenType.CONTROL] * len(own)

    class Writer(tiny_models._Model):
        def add_token_list(self, tokens):
            GGUFWriter.add_token_list(self, [*tokens, *spellings])

        def add_token_types(self, types):
            GGUFWriter.add_token_types(self, [*types, *kinds])

    with patch.multiple(tiny_models, _Model=Writer, VOCABULARY=256 + len(TOKENS) + len(own)):
        return tiny_models.write_tiny_model(path, chat_template=TEMPLATES[name])


class Actor:
    def __init__(self, model, folder, name):
        self.model, self.name = model, name
        self.spellings = SPELLINGS + [text.encode() for text in OWN_CONTROLS.get(name, ())]
        self._files = (folder / f"script-{number}" for number in count())

    async def say(self, script, prompt, crash_after=(), **options):
        """The choice that comes of a script. Its deltas are kept in `deltas`."""
        words = f"{script}<|im_end|>".encode()
        crashes = [words.index(at) + len(at) for at in crash_after]
        (file := next(self._files)).write_bytes(pickle.dumps((words, crashes, self.spellings)))
        options = {"seed": 1, "max_tokens": 400, "cache_salt": str(file)} | options
        # The logits that are scored are noise, which never wants to end a string.
        options.setdefault("length_at_bounds", False)
        async with self.model.stream(prompt, **options) as stream:
            self.deltas = [delta async for delta in stream]
            self.answer = await stream.answer()
        self.prompt_ids = list(stream.prompt)
        self.prompt = b"".join(self.spellings[token] for token in stream.prompt).decode()
        return self.answer.choices[0]


@asynccontextmanager
async def actor(name, folder):
    command = [sys.executable, scripted_runner.__file__]
    settings = {"threads": 1, "kv_tokens": 8192, "slots": 32, "kv_type": "f32"}
    with patch("slotwise.supervisor.process.RUNNER_COMMAND", command):
        async with slotwise.open(write_model(folder / "actor.gguf", name), **settings) as model:
            yield Actor(model, folder, name)
