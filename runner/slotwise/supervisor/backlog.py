"""The bound on a model's live calls, and how fast they end."""

from array import array
from collections import Counter
from collections.abc import Iterable, Iterator

from slotwise.supervisor.call import Call
from slotwise_protocol.errors import SlotwiseError

MAX_QUEUE_BYTES = 128 << 20
# OpenAI's client does not retry when it is told to wait for over two minutes.
MAX_RETRY_AFTER_S = 60.0
_RECENT_CALLS = 256


class RingBuffer:
    """The latest numbers, in one array. As objects, each could pin a megabyte of Python's heap."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._values = array("d")

    def __len__(self) -> int:
        return len(self._values)

    def __iter__(self) -> Iterator[float]:
        return iter(self._values)

    def append(self, value: float) -> None:
        self._values.append(value)
        del self._values[: -self._size]


def with_reserve(limit: int) -> int:
    """An eighth more, which is kept for calls that are more urgent than some in a full queue."""
    return limit + max(1, limit // 8)


class Backlog:
    def __init__(self, max_choices: int) -> None:
        # In order of arrival.
        self.calls: dict[Call, None] = {}
        # By priority.
        self._choices: Counter[int] = Counter()
        self._bytes: Counter[int] = Counter()
        self._max_choices = max_choices
        # The busy time between one answer and the next.
        self._gaps_s = RingBuffer(_RECENT_CALLS)
        self._last_answer_at = 0.0
        # How many calls were live at each of those answers.
        self.recent_loads = RingBuffer(_RECENT_CALLS)

    @property
    def choices(self) -> int:
        return self._choices.total()

    @property
    def size_bytes(self) -> int:
        return self._bytes.total()

    @property
    def answers_per_s(self) -> float | None:
        busy_s = sum(self._gaps_s)
        return len(self._gaps_s) / busy_s if busy_s else None

    def checked(self, calls: Iterable[Call]) -> list[Call]:
        """Refuses the inputs of one request for good if they would overfill an empty queue."""
        taken, size_bytes = list[Call](), 0
        for call in calls:
            size_bytes += call.size_bytes
            if taken and (len(taken) >= self._max_choices or size_bytes > MAX_QUEUE_BYTES):
                raise SlotwiseError.refusal("inputs", "these inputs overfill even an empty queue")
            taken.append(call)
        return taken

    def add(self, call: Call) -> None:
        if not self.calls:
            self._last_answer_at = call.submitted_at
        elif not (
            _fits(self._choices, call.priority, call.choices, self._max_choices)
            and _fits(self._bytes, call.priority, call.size_bytes, MAX_QUEUE_BYTES)
        ):
            # Long enough for a tenth of the queue to go, so that retries do not come as a storm.
            wait_s = len(self.calls) / 10 / (self.answers_per_s or 10)
            raise SlotwiseError.queue_full(min(max(wait_s, 1.0), MAX_RETRY_AFTER_S))
        self.calls[call] = None
        self._choices[call.priority] += call.choices
        self._bytes[call.priority] += call.size_bytes

    def remove(self, call: Call, now: float) -> None:
        del self.calls[call]
        self._choices[call.priority] -= call.choices
        self._bytes[call.priority] -= call.size_bytes
        # A tokenizer call makes no token, and says nothing of the pace.
        if call.error is None and call.gained_tokens:
            self.recent_loads.append(len(self.calls) + 1)
            self._gaps_s.append(now - self._last_answer_at)
            self._last_answer_at = now


def _fits(used: Counter[int], priority: int, size: int, limit: int) -> bool:
    as_urgent = sum(amount for level, amount in used.items() if level <= priority)
    return as_urgent + size <= limit and used.total() + size <= with_reserve(limit)
