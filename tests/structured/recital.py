"""Puts an answer through the real grammars and parser, a byte at a time, with no runner."""

import json
from contextlib import closing, contextmanager
from functools import cache
from itertools import chain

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
def recitals(path, templates=TEMPLATES):
    """Gives `recite(template's name, script, chat, constraint)`, for a model of byte tokens.

    With a `Random` for its script, the model writes anything that the grammars allow.
    """
    with closing(LlamaModel(path, Settings())) as model:
        tokenizer = LlamaTokenizer(model.pointer)

        @cache
        def compiler(name):
            form = ChatFormat(templates[name], None, None)
            return form, ConstraintCompiler(tokenizer, form)

        def recite(name, script, chat, constraint=None):
            form, grammars = compiler(name)
            reading = form.reading(chat, form.render(chat))
            rules = deep_thread(grammars.rules, constraint, reading).result()
            parser, end = OutputParser(tokenizer, (), rules, str), min(tokenizer.end_tokens)
            tokens = script.encode() if isinstance(script, str) else _noise(parser, script)
            return _read(parser, tokens, end)

        yield recite


def _noise(parser, random):
    """Bytes that the grammar allows. It often tries to close a string or a tag."""
    closers, wanted = ['<|"|>', "</arg_value>", "</｜DSML｜parameter>", '"', "]", "}"], b""  # noqa: RUF001
    while not parser.stopped:
        mask = int.from_bytes(parser.matcher.allowed(), "little")
        allowed = [byte for byte in range(256) if mask >> byte & 1]
        if not wanted and random.random() < 0.3:
            wanted = random.choice(closers).encode()
        if not wanted or wanted[0] not in allowed:
            wanted = bytes([random.choice(allowed)])
        yield wanted[0]
        wanted = wanted[1:]


def _read(parser, tokens, end):
    """Returns the reasoning, the text, and each call's name and arguments."""
    said, data = [], []
    for token in chain(tokens, [end]):
        data.append(token % 256)
        if parser.stopped and token == end:
            break
        if matcher := parser.matcher:
            if not matcher.allowed()[token // 8] >> token % 8 & 1:
                raise Masked(bytes(data[-200:]))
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
