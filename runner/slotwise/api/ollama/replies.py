"""An answer in the shapes of /api/generate and /api/chat."""

from collections.abc import AsyncGenerator
from dataclasses import dataclass
from datetime import UTC, datetime

from slotwise.api.ollama.ndjson import line
from slotwise.supervisor.stream import Stream

Json = dict[str, object]


@dataclass(frozen=True)
class Reply:
    model: str
    chat: bool
    with_context: bool = False

    def part(self, text: str) -> Json:
        said = {"message": {"role": "assistant", "content": text}}
        content = said if self.chat else {"response": text}
        return {"model": self.model, "created_at": datetime.now(UTC), **content, "done": False}

    def done(self, reason: str, text: str = "") -> Json:
        return self.part(text) | {"done": True, "done_reason": reason}

    async def lines(self, stream: Stream, cold: bool) -> AsyncGenerator[bytes, None]:
        async for delta in stream:
            if delta.text:
                yield line(self.part(delta.text))
        yield line(await self.last(stream, cold, with_text=False))

    async def last(self, stream: Stream, cold: bool, with_text: bool) -> Json:
        """`cold` says that the request had to wait for its model."""
        answer = await stream.answer()
        (choice,) = answer.choices
        body = self.done(choice.finish_reason, choice.text if with_text else "")
        if self.with_context:
            body["context"] = [*stream.prompt, *choice.tokens]
        return body | {
            "total_duration": _ns(stream.submitted_at, stream.ended_at),
            "load_duration": _ns(stream.submitted_at, stream.started_at) if cold else 0,
            "prompt_eval_count": answer.prompt_tokens,
            "prompt_eval_duration": _ns(stream.started_at, stream.first_token_at),
            "eval_count": answer.completion_tokens,
            "eval_duration": _ns(stream.first_token_at, stream.ended_at),
            "cached_tokens": answer.cached_tokens,
            "truncated_tokens": answer.truncated_tokens,
            "shifts": choice.shifts,
        }


def _ns(start: float | None, end: float | None) -> int:
    assert start is not None and end is not None
    return max(1, round((end - start) * 1e9))  # Clients divide by it.
