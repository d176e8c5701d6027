"""Jinja's immutable sandbox, with limits on time and size."""

import time
from collections.abc import Iterable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any

from jinja2 import Template, nodes
from jinja2.exceptions import SecurityError
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from slotwise_protocol.request import MAX_PROMPT_BYTES

RENDER_LIMIT_S = 2.0
MAX_CHARACTERS = 2 * MAX_PROMPT_BYTES
_MAX_NUMBER_BITS = 1 << 16
_SEQUENCES = (str, list, tuple)

# In the thread's own CPU time, so that a busy machine fails no honest template.
_deadline: ContextVar[float] = ContextVar("deadline")


class Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**"})

    def compile_limited(self, source: str) -> Template:
        self.filters.update(_timed=_timed, _sized=_sized)
        tree = self.parse(source)
        _Limits().visit(tree).set_environment(self)
        return self.from_string(tree)

    def call(self, context: Context, callee: Any, /, *args: Any, **kwargs: Any) -> Any:
        _check_time()
        return _sized(super().call(context, callee, *args, **kwargs))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        """One product can outlast the deadline or fill memory, so its size is checked first."""
        if isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * right if operator == "**" else left.bit_length()
            if bits > _MAX_NUMBER_BITS:
                raise SecurityError("it made too large a number")
        for sequence, times in (left, right), (right, left):
            if isinstance(sequence, _SEQUENCES) and isinstance(times, int):
                _check_size(len(sequence) * times)
        return super().call_binop(context, operator, left, right)


def render_limited(template: Template, variables: Mapping[str, object]) -> str:
    _deadline.set(time.thread_time() + RENDER_LIMIT_S)
    parts, size = [], 0
    for part in template.generate(variables):
        parts.append(part)
        _check_size(size := size + len(part))
    return "".join(parts)


class _Limits(NodeTransformer):
    """Jinja has no hook for loops or for `~`, so checks are written into the syntax tree."""

    def visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        node = self.generic_visit(node)
        if isinstance(node, nodes.For):
            node.iter = _filtered(node.iter, "_timed")
        return _filtered(node, "_sized") if isinstance(node, nodes.Add | nodes.Concat) else node


def _filtered(node: nodes.Node, name: str) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


def _timed(items: Iterable[object] | None) -> Iterator[object]:
    # Some templates loop over `tools` without asking whether there are any.
    for item in items or ():
        _check_time()
        yield item


def _sized(value: object) -> object:
    if isinstance(value, _SEQUENCES):
        _check_size(len(value))
    return value


def _check_time() -> None:
    if time.thread_time() > _deadline.get():
        raise SecurityError(f"it ran for more than {RENDER_LIMIT_S:g} s")


def _check_size(size: int) -> None:
    if size > MAX_CHARACTERS:
        raise SecurityError(f"it made more than {MAX_CHARACTERS:,} characters")
