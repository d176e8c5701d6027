"""One choice of a text completion: its echo, and its log-probabilities in that route's shape."""

import codecs
from collections.abc import Sequence

from slotwise_protocol.messages import Score

_Decoder = codecs.getincrementaldecoder("utf-8")


class Transcript:
    """Takes a choice whole or delta by delta. Offsets count the characters of its text."""

    def __init__(self) -> None:
        self._decoder = _Decoder(errors="replace")
        self._length = 0
        self._columns = _columns()

    def echo(self, prompt: str | None, scores: Sequence[Score]) -> str:
        """The prompt as it was sent, unless the tokens that were scored spell something else."""
        spelled = b"".join(score.chosen.piece for score in scores).decode(errors="replace")
        text = prompt if prompt is not None and spelled.endswith(prompt) else spelled
        # What the tokenizer put first, such as a BOS, is no part of the text.
        self._length = len(text) - len(spelled)
        self.add(scores)
        self._columns["token_logprobs"][0] = self._columns["top_logprobs"][0] = None
        self._decoder.reset()
        self._length = len(text)
        return text

    def add(self, scores: Sequence[Score]) -> None:
        for score in scores:
            top: dict[str, float] = {}
            # Two tokens may be spelled alike, and then the likelier one stands.
            for candidate in (*score.top, score.chosen):
                top.setdefault(_spelling(candidate.piece), candidate.logprob)
            row = _spelling(score.chosen.piece), score.chosen.logprob, top, max(0, self._length)
            for column, value in zip(self._columns.values(), row, strict=True):
                column.append(value)
            self._length += len(self._decoder.decode(score.chosen.piece))

    def take(self) -> dict[str, list[object]]:
        """The scores since the last call."""
        columns, self._columns = self._columns, _columns()
        return columns


def _columns() -> dict[str, list[object]]:
    return {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}


def _spelling(piece: bytes) -> str:
    try:
        return piece.decode()
    except UnicodeDecodeError:
        # OpenAI's form for part of a character, which also keeps such tokens apart as keys.
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)
