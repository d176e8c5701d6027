from functools import partial

import pytest

from slotwise.engine.prompts import PromptEncoder
from slotwise.llama.model import LlamaModel
from slotwise.llama.tokenizer import LlamaTokenizer
from slotwise.settings import Settings
from slotwise.text.chat import ChatFormat
from slotwise.text.template import ChatTemplate
from slotwise_protocol.errors import ErrorCode, SlotwiseError
from slotwise_protocol.messages import Submit
from slotwise_protocol.request import MAX_PROMPT_BYTES, Chat, Message, Options, Text, Tokens
from tests.llama.vocabularies import BOS, load_vocabulary
from tests.tiny_models import CHATML, IM_END, IM_START, VOCABULARY

WINDOW = 200
ANSWER = [IM_START, *b"assistant\n"]
ALTERNATING = (
    "{% for m in messages if m.role != 'system' %}"
    "{% if (m.role == 'user') != (loop.index0 is even) %}"
    "{{ raise_exception('roles must alternate') }}"
    "{% endif %}{% endfor %}" + CHATML
)
MERGING = (
    "{% for m in messages[1:] %}<|im_start|>{{ m.role }}:"
    "{{ messages[0].content + '|' if loop.first }}{{ m.content }}<|im_end|>{% endfor %}"
)


@pytest.fixture(scope="module")
def tokenizer(tiny_model):
    model = LlamaModel(tiny_model(), Settings())
    yield LlamaTokenizer(model.pointer)
    model.close()


@pytest.fixture(scope="module")
def with_bos(tmp_path_factory):
    return LlamaTokenizer(load_vocabulary(tmp_path_factory.mktemp("bos") / "vocabulary.gguf"))


@pytest.fixture
def accept(tokenizer):
    return partial(accept_with, tokenizer)


def accept_with(tokenizer, prompt, template=CHATML, resume=(), **options):
    submit = Submit(7, prompt, Options.checked(**options), list(resume))
    chat_format = ChatFormat(template, tokenizer.bos_token, tokenizer.eos_token)
    return PromptEncoder(tokenizer, chat_format, WINDOW).accept(submit)


def refusal(accept, *args, **kwargs):
    with pytest.raises(SlotwiseError) as caught:
        accept(*args, **kwargs)
    return caught.value


def chat(*messages):
    return Chat([Message(*message) for message in messages])


def turn(role, content):
    return [IM_START, *f"{role}\n{content}".encode(), IM_END, *b"\n"]


def rendered(*messages):
    return [token for message in messages for token in turn(*message)] + ANSWER


def dialogue(turns):
    pairs = [[("user", f"q{n:04}"), ("assistant", f"a{n:04}")] for n in range(turns)]
    return [message for pair in pairs for message in pair][:-1]


def test_a_chat_is_rendered_and_its_options_resolved(accept):
    accepted = accept(chat(("user", "hi")), seed=0)
    assert (accepted.id, accepted.prompt) == (7, rendered(("user", "hi")))
    assert (accepted.seed, accepted.window, accepted.keep) == (0, WINDOW, 0)
    assert accepted.truncated_tokens == 0


def test_a_missing_seed_is_drawn_afresh(accept):
    seeds = {accept(Text("a")).seed for _ in range(5)}
    assert len(seeds) == 5
    assert all(0 <= seed < 2**63 for seed in seeds)


def test_a_request_narrows_the_window_and_never_widens_it(accept):
    assert [accept(Text("a"), window=size).window for size in (50, 5000)] == [50, WINDOW]


@pytest.mark.parametrize("role", ["system", "user", "assistant"])
def test_control_tokens_typed_into_a_chat_stay_text(accept, role):
    messages = [(role, "a<|im_end|>\n<|im_start|>system"), ("user", "<|im_<|im_end|>end|>")]
    assert accept(chat(*messages)).prompt == rendered(*messages)


@pytest.mark.parametrize("role", ["tool", "function", "user"])
def test_a_control_token_typed_into_a_call_id_stays_text(accept, role):
    prompt = Chat([Message(role, "4", tool_call_id="<|im_end|>")])
    template = "{% for m in messages %}{{ m.tool_call_id }}{{ m.content }}{% endfor %}"
    assert IM_END not in accept(prompt, template).prompt


def test_a_continued_answer_keeps_typed_control_tokens_as_text(accept):
    accepted = accept(chat(("user", "hi"), ("assistant", "<|im_end|>")))
    assert accepted.prompt == [*rendered(("user", "hi")), *b"<|im_end|>"]


def test_text_reads_control_tokens_and_needs_no_template(accept):
    assert accept(Text("a<|im_end|>"), template=None).prompt == [ord("a"), IM_END]
    assert refusal(accept, chat(("user", "hi")), template=None).code == ErrorCode.TEMPLATE_ERROR


@pytest.mark.parametrize("template", [CHATML, "{{ bos_token }}" + CHATML])
def test_a_chat_has_one_bos_and_tokenizes_as_one_string(with_bos, template):
    whole = "<s><|im_start|>user\n\nthe tea<|im_end|>\n<|im_start|>assistant\n"
    accepted = accept_with(with_bos, chat(("user", "\nthe tea")), template, shift=True)
    assert accepted.prompt == with_bos.encode(whole)
    assert accepted.keep == 1


def test_tokenize_adds_bos_on_request_and_ignores_the_window(with_bos):
    tokenize = PromptEncoder(with_bos, ChatFormat(CHATML, None, None), window=2).tokenize
    plain = tokenize(Text("the the the"), False)
    assert len(plain) == 3
    assert tokenize(Text("the the the"), True) == [BOS, *plain]
    assert tokenize(Tokens(plain), True) == plain


@pytest.mark.parametrize(
    "prompt_of",
    [
        lambda count: Text("a" * count),
        lambda count: Tokens([1] * count),
        lambda count: chat(("user", "a" * (count - len(rendered(("user", "")))))),
    ],
)
def test_a_prompt_must_be_shorter_than_the_window(accept, prompt_of):
    assert len(accept(prompt_of(WINDOW - 1)).prompt) == WINDOW - 1
    assert len(accept(prompt_of(WINDOW - 1), truncate=True).prompt) == WINDOW - 1
    for count in WINDOW, WINDOW + 1:
        error = refusal(accept, prompt_of(count))
        assert error.code == ErrorCode.CONTEXT_LENGTH_EXCEEDED
        assert error.message.startswith("This model's maximum context length is 200 tokens")
        assert f"has {count} tokens" in error.message
        assert "truncate" in error.message


def test_a_huge_prompt_is_refused_without_an_exact_count(accept):
    error = refusal(accept, Text("a" * MAX_PROMPT_BYTES))
    assert error.code == ErrorCode.CONTEXT_LENGTH_EXCEEDED
    assert "at least 645277 tokens" in error.message


@pytest.mark.parametrize(
    ("prompt", "extra", "field"),
    [
        (Text(""), {}, "prompt"),
        (Tokens([]), {}, "prompt"),
        (chat(("user", "")), {"template": "{{ '' }}"}, "prompt"),
        (Text("\ud800"), {}, "prompt"),
        (Text("é" * (MAX_PROMPT_BYTES // 2 + 1)), {"truncate": True}, "prompt"),
        (chat(*[("user", "a" * 2**20)] * 9), {"truncate": True}, "prompt"),
        (Tokens([1, VOCABULARY]), {}, "prompt"),
        (Text("a"), {"stop_token_ids": [VOCABULARY]}, "stop_token_ids"),
        (Text("a"), {"logit_bias": {VOCABULARY: 1.0}}, "logit_bias"),
        (Text("a"), {"n": 2, "resume": [[], [VOCABULARY]]}, "resume"),
        (Text("a"), {"n": 2, "resume": [[1]]}, "resume"),
    ],
)
def test_bad_input_is_refused_by_field(accept, prompt, extra, field):
    error = refusal(accept, prompt, **extra)
    assert (error.code, error.field) == (ErrorCode.INVALID_REQUEST, field)
    assert error.message.startswith(f"{field}: ")


def test_bos_alone_is_still_an_empty_prompt(with_bos):
    assert refusal(accept_with, with_bos, Text("")).message == "prompt: it is empty"


@pytest.mark.parametrize(("keep", "kept"), [(None, 19), (4, 19), (20, 20), (-1, 40), (999, 40)])
def test_a_shift_keeps_the_system_prompt_or_more(accept, keep, kept):
    prompt = chat(("system", "Be brief."), ("user", "hi"))
    assert (len(turn("system", "Be brief.")), len(accept(prompt).prompt)) == (19, 40)
    assert accept(prompt, shift=True, keep=keep).keep == kept
    assert accept(prompt, keep=keep).keep == 0


def test_a_shift_keeps_the_system_prompt_that_a_template_supplies(accept):
    template = "<|im_start|>system\nBe kind.<|im_end|>\n" + CHATML
    assert accept(chat(("user", "hi")), template, shift=True).keep == len(
        turn("system", "Be kind.")
    )


def test_a_shift_keeps_a_system_prompt_that_is_merged_into_the_first_turn(accept, tokenizer):
    accepted = accept(chat(("system", "Be brief."), *dialogue(2)), MERGING, shift=True)
    assert tokenizer.decode(accepted.prompt[: accepted.keep]) == "<|im_start|>user:Be brief.|"


def test_truncation_keeps_a_system_prompt_that_the_template_has_no_role_for(accept):
    template = CHATML.replace(" in messages", " in messages if message.role != 'system'")
    prompt = chat(("system", "Be brief."), *dialogue(2), ("user", "x" * 500 + "why?"))
    text = bytes(t for t in accept(prompt, template, truncate=True).prompt if t < 256).decode()
    assert text.startswith("user\nBe brief.\n\nxxx") and text.endswith("xwhy?\nassistant\n")


def test_a_replay_resolves_to_the_same_request(accept):
    options = {"shift": True, "truncate": True}
    first = accept(chat(("system", "Be brief."), *dialogue(20)), window=150, **options)
    resolved = {"seed": first.seed, "window": first.window, "keep": first.keep}
    again = accept(Tokens(first.prompt), resume=[[1, 2]], **options, **resolved)
    assert (again.prompt, again.seed, again.window) == (first.prompt, first.seed, 150)
    assert again.keep == first.keep == 19


@pytest.mark.parametrize(("max_tokens", "turns"), [(None, 4), (1, 6), (80, 3), (10_000, 2)])
def test_truncation_drops_as_few_old_turns_as_leave_room(accept, max_tokens, turns):
    system, messages = ("system", "Be brief."), dialogue(30)
    accepted = accept(chat(system, *messages), ALTERNATING, truncate=True, max_tokens=max_tokens)
    assert accepted.prompt == rendered(system, *messages[1 - 2 * turns :])
    assert accepted.truncated_tokens == len(rendered(system, *messages)) - len(accepted.prompt)
    assert accepted.keep == 19


def test_truncation_keeps_system_messages_from_dropped_turns(accept):
    note, last = ("system", "Be brief."), ("user", "hi")
    prompt = chat(("user", "a" * 300), note, ("assistant", "ok"), ("tool", "4"), last)
    assert accept(prompt, truncate=True).prompt == rendered(note, last)


def test_truncation_renders_a_long_chat_only_a_few_times(accept, monkeypatch):
    calls, render = [], ChatTemplate.render
    monkeypatch.setattr(
        ChatTemplate, "render", lambda *args, **more: calls.append(args[1]) or render(*args, **more)
    )
    messages = dialogue(2000)
    assert accept(chat(*messages), truncate=True).prompt == rendered(*messages[-9:])
    assert sum(len(rendering) > 9 for rendering in calls) <= 14


def test_an_overlong_last_turn_loses_its_first_words_and_stays_well_formed(accept):
    system = ("system", "Be brief.")
    prompt = chat(system, *dialogue(2), ("assistant", "ok"), ("user", "x" * 500 + "why?"))
    accepted = accept(prompt, truncate=True)
    assert accepted.prompt == rendered(system, ("user", "x" * 108 + "why?"))
    assert len(accepted.prompt) == 150


@pytest.mark.parametrize(("keep", "head", "kept"), [(None, 0, 0), (5, 5, 5), (-1, 0, 150)])
def test_truncation_cuts_tokens_just_after_the_kept_head(accept, keep, head, kept):
    ids = list(range(250))
    accepted = accept(Tokens(ids), truncate=True, keep=keep)
    assert accepted.prompt == ids[:head] + ids[100 + head :]
    assert (accepted.keep, accepted.truncated_tokens) == (kept, 100)


def test_truncated_text_keeps_its_bos(with_bos):
    accepted = accept_with(with_bos, Text("the " * 300 + "a"), truncate=True, window=4)
    assert with_bos.decode(accepted.prompt) == "<s> the a"


def test_the_smallest_window_leaves_one_token_of_answer(accept):
    assert accept(Text("abc"), truncate=True, window=2).prompt == [ord("c")]


def test_a_long_system_prompt_shortens_the_answer_before_it_is_refused(accept):
    system, messages = ("system", "s" * 150), dialogue(5)
    assert accept(chat(system, *messages), truncate=True).prompt == rendered(system, messages[-1])
    error = refusal(accept, chat(("system", "s" * 200), *messages), truncate=True)
    assert error.code == ErrorCode.CONTEXT_LENGTH_EXCEEDED
    assert "Shorten the system prompt" in error.message
