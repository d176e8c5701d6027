"""Which requests have their loops ended, and how long a loop must be."""

import math
import re

from slotwise.engine.core.loops import LOOP_TOKENS
from slotwise_protocol.messages import Accepted
from slotwise_protocol.request import Constraint, JsonSchema, Options, Regex

# A lower bound in a schema, or a count in a regex.
_COUNTS = re.compile(r'(?:"min(?:Items|Length|Properties)"\s*:\s*|\{)(\d{1,9})')
# Fewer items than this can fill a loop only if each is long enough for the model to vary it.
_MANY = 32


def loop_tokens(options: Options, accepted: Accepted) -> int | None:
    """The length of a loop that ends this request's answers, or None if no loop does."""
    stops, forced = options.stop_loops, 0
    if stops is None:
        chose_length = options.max_tokens or options.ignore_eos
        stops = not chose_length and not any(map(_demands_many, _grammars(options, accepted)))
        forced = _most_forced(options.constraint) if stops else 0
    if not stops:
        return None
    # An answer may copy or label what repeats in its prompt, and limited thinking ends by itself.
    return max(LOOP_TOKENS, len(accepted.prompt), (options.max_thinking or 0) + 1, forced + 1)


def _most_forced(constraint: Constraint | None) -> int:
    """A constraint may spell a loop out, such as a row of zeros. A token has at least a byte."""
    if isinstance(constraint, Regex):
        return round(len(constraint.pattern.encode()) * 2 ** _log_count(constraint.pattern))
    return len(constraint.schema.encode()) if isinstance(constraint, JsonSchema) else 0


def _grammars(options: Options, accepted: Accepted) -> list[str]:
    sources = [tool.parameters for tool in accepted.reading.tools] if accepted.reading else []
    if isinstance(options.constraint, JsonSchema):
        sources.append(options.constraint.schema)
    if isinstance(options.constraint, Regex):
        sources.append(options.constraint.pattern)
    return sources


def _demands_many(source: str) -> bool:
    return _log_count(source) >= math.log2(_MANY)


def _log_count(source: str) -> float:
    """Counts multiply when they nest, as in a grid of zeros. This assumes that all of them do."""
    counts = (int(count) for count in _COUNTS.findall(source))
    return sum(math.log2(count) for count in counts if count)
