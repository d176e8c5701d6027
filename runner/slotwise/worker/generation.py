"""A request inside the engine: its sequences, and the text that their tokens make."""

from array import array

from slotwise.core.sequence import Request, Sequence
from slotwise.llama.sampling import Row
from slotwise.llama.tokenizer import Tokenizer
from slotwise.text.holdback import Holdback
from slotwise_protocol.errors import ErrorCode, SlotwiseError
from slotwise_protocol.messages import Accepted, Delta, Submit


class Generation:
    def __init__(self, submit: Submit, accepted: Accepted, tokenizer: Tokenizer) -> None:
        self.id = submit.id
        self.started = False
        self._options = options = submit.options
        self._seed = accepted.seed
        self._tokenizer = tokenizer
        request = Request(
            id=submit.id,
            prompt=array("i", accepted.prompt),
            window=accepted.window,
            max_tokens=options.max_tokens,
            shift=options.shift,
            keep=accepted.keep,
            priority=options.priority,
            salt=options.cache_salt,
        )
        self.unfinished = {
            Sequence(request, choice): Holdback(options.stop) for choice in range(options.n)
        }
        for sequence, tokens in zip(list(self.unfinished), submit.resume, strict=False):
            self._replay(sequence, tokens)

    def row(self, sequence: Sequence) -> Row:
        prompt = sequence.request.prompt
        return Row(self._options, self._seed, sequence.choice, prompt, sequence.output)

    def read(self, sequence: Sequence, token: int) -> tuple[str, bool]:
        """The text that a token releases, and whether the answer stops there."""
        if token in self._tokenizer.end_tokens:
            return "", True
        holdback = self.unfinished[sequence]
        return holdback.push(self._tokenizer.piece(token)), holdback.stopped

    def delta(self, sequence: Sequence, text: str) -> Delta:
        """Reports the token that the sequence has just taken."""
        token, reason = sequence.output[-1], sequence.finish_reason
        if reason is None:
            return Delta(self.id, sequence.choice, text, [token])
        text += self.unfinished.pop(sequence).flush()
        return Delta(self.id, sequence.choice, text, [token], reason, sequence.shifts)

    def _replay(self, sequence: Sequence, tokens: list[int]) -> None:
        """Rebuilds the state that these tokens left. Their text has been sent already."""
        for token in tokens:
            if sequence.finish_reason:
                raise SlotwiseError(
                    ErrorCode.INVALID_REQUEST, "resume goes on past the end of an answer", "resume"
                )
            sequence.append(token, stops=self.read(sequence, token)[1])
        if sequence.finish_reason:
            del self.unfinished[sequence]
