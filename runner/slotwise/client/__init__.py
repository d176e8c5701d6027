"""slotwise from Python: `with slotwise.open(MODEL) as model`, or `async with`."""

from slotwise.client.answer import Answer, AnswerError, Choice, PromptError
from slotwise.client.blocking import BlockingModel
from slotwise.client.model import Model
from slotwise.client.opening import load, open

__all__ = [
    "Answer",
    "AnswerError",
    "BlockingModel",
    "Choice",
    "Model",
    "PromptError",
    "load",
    "open",
]
