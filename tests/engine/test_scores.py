"""Log-probabilities and embeddings from a real runner, against libllama called directly."""

import asyncio
import os
import signal
from array import array
from contextlib import closing

import numpy as np
import pytest

import slotwise
from slotwise import ErrorCode, SlotwiseError
from slotwise.engine.core.step import Run, Trim
from slotwise.llama.context import Context
from slotwise.llama.model import LlamaModel
from slotwise.placement.sizing import ContextSizes
from slotwise.settings import Settings
from slotwise_protocol.request import Text

SETTINGS = {"threads": 1, "kv_tokens": 512, "slots": 4, "kv_type": "f32"}
PROMPT = "A long prompt, of more tokens than a batch has rows of logits for. " * 3


def log_probabilities(path, tokens):
    """Row i is the distribution of the token after the first i + 1."""
    with (
        closing(LlamaModel(path, Settings())) as model,
        closing(Context(model, ContextSizes(256, 256, 256, 1), "f32")) as context,
    ):
        run = Run(0, 0, array("i", tokens), len(tokens))
        logits = context.execute([Trim(0, 0)], [run]).astype(np.float64)
    return logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))


@pytest.mark.parametrize("family", ["llama", "lfm2"])
async def test_scores_are_the_model_s_own_even_for_a_cached_prompt(tiny_model, family):
    options = {"max_tokens": 8, "ignore_eos": True, "logit_bias": {65: 3}, "top_k": 0, "n": 2}
    async with slotwise.open(tiny_model(family), **SETTINGS) as model:
        await model.generate(Text(PROMPT), **options)
        answer, *others = await asyncio.gather(
            model.generate(Text(PROMPT), logprobs=3, prompt_logprobs=3, **options),
            *(model.generate(Text(PROMPT[:size]), **options) for size in (5, 50)),
        )
    assert answer.prompt_scores[0].chosen.piece == b"A"
    for choice in answer.choices:
        tokens = [*PROMPT.encode(), *choice.tokens]
        expected = log_probabilities(tiny_model(family), tokens)[:-1]
        scores = answer.prompt_scores[1:] + choice.scores
        for token, score, row in zip(tokens[1:], scores, expected, strict=True):
            assert score.chosen.token == token
            assert score.chosen.logprob == pytest.approx(row[token], abs=1e-3)
            top = [each.logprob for each in score.top]
            assert top == pytest.approx(np.sort(row)[:-4:-1], abs=1e-3)
    assert not others[0].prompt_scores and not others[0].choices[0].scores


@pytest.mark.parametrize("family", ["llama", "gemma3", "mamba", "lfm2", "qwen35"])
async def test_embeddings_in_a_batch_are_those_alone(tiny_model, family):
    inputs = [Text(PROMPT[:size]) for size in range(1, 200, 4)]

    def vectors(replies):
        return np.array([np.frombuffer(reply.vector, "<f4") for reply in replies])

    async with slotwise.open(tiny_model(family), **SETTINGS) as model:
        embed = model.supervisor.embed
        together, _ = await asyncio.gather(embed(inputs), model.generate("hi", max_tokens=50))
        alone = [(await embed([each]))[0] for each in inputs[::7]]
    assert [reply.prompt_tokens for reply in together] == list(range(1, 200, 4))
    assert np.abs(vectors(together)[::7] - vectors(alone)).max() < 5e-3
    assert np.abs(vectors(together)[1] - vectors(together)[2]).max() > 5e-2


async def test_an_input_is_embedded_whole_or_refused_and_survives_a_kill(tiny_model):
    async with slotwise.open(tiny_model(), **SETTINGS, ctx=64) as model:
        embed = model.supervisor.embed
        with pytest.raises(SlotwiseError, match=r"64 tokens.*65") as refusal:
            await embed([Text("a"), Text("a" * 65)])
        assert refusal.value.code == ErrorCode.CONTEXT_LENGTH_EXCEEDED
        assert refusal.value.field == "input[1]"
        os.kill(model.pid, signal.SIGKILL)
        whole, cut = await embed([Text("a" * 64), Text("a" * 70)], truncate=True)
        assert (cut.prompt_tokens, cut.truncated_tokens, cut.vector) == (64, 6, whole.vector)
