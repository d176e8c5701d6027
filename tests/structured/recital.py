"""Puts an answer through the real grammars and parser, a byte at a time, with no runner."""

import json
from contextlib import closing, contextmanager

from slotwise.engine.constraints import ConstraintCompiler
from slotwise.engine.parser import OutputParser, ParsedDelta
from slotwise.engine.threads import deep_thread
from slotwise.llama.model import LlamaModel
from slotwise.llama.tokenizer import LlamaTokenizer
from slotwise.settings import Settings
from slotwise.text.chat import ChatFormat
from tests.structured.actors import TEMPLATES


class Masked(Exception):
    """The grammar does not allow what the model wanted to write."""


@contextmanager
def recitals(path):
    """Gives `recite(template's name, script, chat, constraint)`, for a model of byte tokens."""
    with closing(LlamaModel(path, Settings())) as model:
        tokenizer = LlamaTokenizer(model.pointer)
        formats = {name: ChatFormat(source, None, None) for name, source in TEMPLATES.items()}
        rulebooks = {name: ConstraintCompiler(tokenizer, each) for name, each in formats.items()}

        def recite(name, script, chat, constraint=None):
            reading = formats[name].reading(chat, formats[name].render(chat))
            rules = deep_thread(rulebooks[name].rules, constraint, reading).result()
            return _read(OutputParser(tokenizer, (), rules, str), script, min(tokenizer.end_tokens))

        yield recite


def _read(parser, script, end):
    """Returns the reasoning, the text, and each call's name and arguments."""
    said, data = [], script.encode()
    for at, token in enumerate([*data, end]):
        if parser.stopped and token == end:
            break
        if matcher := parser.matcher:
            if not matcher.allowed()[token // 8] >> token % 8 & 1:
                raise Masked(data[: at + 1][-200:])
            matcher.take(token)
        if token != end:
            said.append(parser.push(token))
    said.append(parser.flush(ParsedDelta()))
    calls = {}
    for piece in (piece for words in said for piece in words.calls):
        calls.setdefault(piece.index, [piece.name, ""])[1] += piece.arguments
    return (
        "".join(words.reasoning for words in said),
        "".join(words.text for words in said),
        [(name, json.loads(arguments)) for name, arguments in calls.values()],
    )
