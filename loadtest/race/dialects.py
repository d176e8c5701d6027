"""How a raw prompt is sent to each kind of server, and how its answer is read."""

from dataclasses import dataclass

import msgspec

from loadtest.race.workloads import Request
from loadtest.wholeness import Answer, NotWhole, Usage, excerpt


class OpenAI:
    path = "/v1/completions"

    def body(self, request: Request) -> dict[str, object]:
        return {
            "prompt": request.prompt.text,
            "max_tokens": request.max_tokens,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
            **request.sampling(),
        }

    def answer(self, request: Request) -> Answer:
        return Answer(request, exact=True)


class _Line(msgspec.Struct):
    response: str = ""
    done_reason: str | None = None
    prompt_eval_count: int = 0
    eval_count: int = 0
    error: object = None


class OllamaAnswer:
    """Ollama has no ignore_eos, so an answer that ends with `stop` may be short."""

    def __init__(self, request: Request) -> None:
        self.texts: list[str] = []
        self._asked = request.max_tokens
        self._unread = b""
        self._last = _Line()

    def feed(self, data: bytes) -> None:
        *lines, self._unread = (self._unread + data).split(b"\n")
        for line in lines:
            try:
                self._last = msgspec.json.decode(line, type=_Line)
            except (msgspec.DecodeError, UnicodeDecodeError):
                raise NotWhole("invalid JSON") from None
            if self._last.error is not None:
                raise NotWhole(f"an error event: {excerpt(line)}")
            if self._last.response:
                self.texts.append(self._last.response)

    def finish(self) -> Usage:
        reason, made = self._last.done_reason, self._last.eval_count
        if reason not in ("stop", "length"):
            raise NotWhole("the stream ended without a done_reason")
        if made > self._asked or (made < self._asked and reason == "length"):
            raise NotWhole("not as many tokens as were asked for")
        return Usage(self._last.prompt_eval_count, made, self._last.prompt_eval_count + made)


@dataclass(frozen=True)
class Ollama:
    path = "/api/generate"

    model: str
    threads: int

    def body(self, request: Request) -> dict[str, object]:
        options = {"num_predict": request.max_tokens, "num_thread": self.threads}
        prompt = {"prompt": request.prompt.text, "raw": True}
        return {"model": self.model, **prompt, "options": options | request.sampling()}

    def answer(self, request: Request) -> OllamaAnswer:
        return OllamaAnswer(request)


Dialect = OpenAI | Ollama
