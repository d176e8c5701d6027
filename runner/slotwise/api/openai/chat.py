"""/v1/chat/completions."""

from slotwise.api.link import Link
from slotwise.api.openai.generation import Generation
from slotwise.api.openai.replies import Reply
from slotwise.api.scores import token_scores
from slotwise.request.openai import ChatFields, Json
from slotwise.request.prompts import call_as_dict
from slotwise.supervisor.output import CompletionOutput
from slotwise.supervisor.supervisor import RequestStream
from slotwise_protocol.messages import CallDelta, Delta


class ChatReply(Reply):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def whole_choice(self, index: int, choice: CompletionOutput, stream: RequestStream) -> Json:
        message: Json = {"role": "assistant", "content": choice.text, **_reasoning(choice)}
        if choice.tool_calls:
            message["content"] = choice.text or None
            message["tool_calls"] = [call_as_dict(call) for call in choice.tool_calls]
        return {"message": message, "logprobs": _logprobs(choice)}

    def chunk_choice(self, index: int, delta: Delta, stream: RequestStream, first: bool) -> Json:
        said: Json = {"role": "assistant"} if first else {}
        if delta.text or not (delta.reasoning or delta.calls):
            said["content"] = delta.text
        if delta.calls:
            said["tool_calls"] = [_call_piece(piece) for piece in delta.calls]
        return {"delta": said | _reasoning(delta), "logprobs": _logprobs(delta)}

    def opens_apart(self, delta: Delta) -> bool:
        # OpenAI's client counts the scores of a choice's first chunk twice.
        return bool(delta.scores or delta.calls)


def chat_generation(fields: ChatFields, link: Link) -> Generation:
    prompts, reply = {"messages": fields.chat(link.defaults)}, ChatReply(fields, link.model)
    return Generation(link, prompts, fields.options(link.defaults), fields.spellings(), reply)


def _reasoning(source: CompletionOutput | Delta) -> Json:
    # Clients are split between the two names.
    text = source.reasoning
    return {"reasoning": text, "reasoning_content": text} if text else {}


def _logprobs(source: CompletionOutput | Delta) -> Json | None:
    return {"content": token_scores(source.scores), "refusal": None} if source.scores else None


def _call_piece(piece: CallDelta) -> Json:
    # Clients join whatever pieces repeat, so only the first has the id and the name.
    rest = call_as_dict(piece) if piece.name else {"function": {"arguments": piece.arguments}}
    return {"index": piece.index, **rest}
