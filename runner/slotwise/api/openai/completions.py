"""/v1/completions."""

from collections import defaultdict

from msgspec.structs import replace

from slotwise.api.link import Link
from slotwise.api.openai.generation import Generation
from slotwise.api.openai.replies import Reply
from slotwise.api.openai.transcript import Transcript
from slotwise.models.installed import Installed
from slotwise.request.openai import Json, TextFields, named_prompts
from slotwise.supervisor.output import CompletionOutput
from slotwise.supervisor.supervisor import RequestStream
from slotwise_protocol.errors import refusal
from slotwise_protocol.messages import Delta
from slotwise_protocol.request import Text

DEFAULT_MAX_TOKENS = 16
# Prompts times n.
MAX_CHOICES = 1024
# Over all choices.
MAX_ECHO_CHARS = 16 << 20


class TextReply(Reply):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(self, fields: TextFields, model: Installed, echoes: list[str | None]) -> None:
        super().__init__(fields, model)
        self._only_echoes = fields.only_echoes
        # What each prompt's choices start with. None leaves it to its scores.
        self._echoes = echoes
        self._transcripts: defaultdict[int, Transcript] = defaultdict(Transcript)

    def whole_choice(self, index: int, choice: CompletionOutput, stream: RequestStream) -> Json:
        return self._said(index, choice, stream)

    def chunk_choice(self, index: int, delta: Delta, stream: RequestStream, first: bool) -> Json:
        return self._said(index, delta, stream) if delta.tokens else {"text": "", "logprobs": None}

    def completion_tokens(self, stream: RequestStream) -> int:
        return 0 if self._only_echoes else stream.completion_tokens

    def _said(self, index: int, source: CompletionOutput | Delta, stream: RequestStream) -> Json:
        first, transcript, echo = index not in self._transcripts, self._transcripts[index], ""
        if first and self._echoes:
            prompt, scores = self._echoes[index // stream.options.n], stream.prompt_scores
            echo = transcript.echo(prompt, scores) if scores else prompt or ""
        if self._only_echoes:
            said: Json = {"text": echo, "finish_reason": "length"}
        else:
            said = {"text": echo + source.text}
            transcript.add(source.scores)
        return said | {"logprobs": None if stream.options.logprobs is None else transcript.take()}


async def text_generation(fields: TextFields, link: Link) -> Generation:
    # The runner always makes a token, which the reply then leaves out.
    asked = replace(fields, max_tokens=1) if fields.only_echoes else fields
    options = asked.options(link.defaults, DEFAULT_MAX_TOKENS)
    prompts = named_prompts(fields.prompt, "prompt", MAX_CHOICES // options.n)
    echoes: list[str | None] = []
    if fields.echo:
        options = replace(options, prompt_logprobs=options.logprobs)
        for field, prompt in prompts.items():
            if isinstance(prompt, Text):
                echoes.append(prompt.text)
            elif options.logprobs is None:
                echoes.append(await link.detokenize(prompt.ids, field))
            else:
                echoes.append(None)
        if options.n * sum(len(echo or "") for echo in echoes) > MAX_ECHO_CHARS:
            raise refusal("echo", f"all choices together may repeat {MAX_ECHO_CHARS:,} characters")
    reply = TextReply(fields, link.model, echoes)
    return Generation(link, prompts, options, fields.spellings(), reply)
