"""A model that knows one answer by heart: each of its pieces is a token that calls up the next."""

from itertools import pairwise

import numpy as np
from gguf import GGUFWriter, TokenType

from tests.tiny_models import CONTROL_TOKENS, IM_END, VOCABULARY

WIDTH = 64
TEMPLATE = """\
{%- if tools %}<|im_start|>system
{{ tools | tojson }}
Call them as <tool_call>
{"name": <function-name>, "arguments": <args-json-object>}
</tool_call><|im_end|>
{% endif %}
{%- for message in messages %}<|im_start|>{{ message.role }}
{{ message.reasoning_content or '' }}{{ message.content or '' }}
{%- for call in message.tool_calls or [] %}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>{% endfor %}<|im_end|>
{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
<think>{{ '\\n\\n</think>\\n\\n' if enable_thinking is false else '' }}{% endif %}"""


def write_reciting_model(path, thoughts, answer):
    """After an open <think> it recites both lists, and otherwise the answer. No piece repeats."""
    pieces = [*thoughts, *answer]
    ids = range(VOCABULARY, VOCABULARY + len(pieces))
    following = {ord(">"): ids[0], **dict(pairwise([*ids, IM_END]))}
    embeddings, output = np.zeros((2, ids.stop, WIDTH), np.float32)
    embeddings[:, 0] = 1
    output[ids[len(thoughts)], 0] = 5
    for axis, (token, successor) in enumerate(following.items(), 1):
        embeddings[token], output[successor, axis] = np.eye(WIDTH)[axis], 5

    model = GGUFWriter(path, "llama")
    model.add_context_length(4096)
    model.add_block_count(1)
    model.add_embedding_length(WIDTH)
    model.add_feed_forward_length(WIDTH)
    model.add_head_count(1)
    model.add_layer_norm_rms_eps(1e-5)
    model.add_tensor("token_embd.weight", embeddings)
    model.add_tensor("output.weight", output)
    for name in "output_norm", "blk.0.attn_norm", "blk.0.ffn_norm":
        model.add_tensor(f"{name}.weight", np.ones(WIDTH, np.float32))
    for name in "attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down":
        model.add_tensor(f"blk.0.{name}.weight", np.zeros((WIDTH, WIDTH), np.float32))

    stand_ins = map(chr, range(256, 512))
    letters = [c if c.isprintable() and c != " " else next(stand_ins) for c in map(chr, range(256))]
    spelled = ["".join(letters[byte] for byte in piece.encode()) for piece in pieces]
    tokens = [*letters, *CONTROL_TOKENS, *spelled]
    model.add_tokenizer_model("gpt2")
    model.add_tokenizer_pre("qwen2")
    model.add_token_list(tokens)
    model.add_token_types(
        [TokenType.CONTROL if token in CONTROL_TOKENS else TokenType.NORMAL for token in tokens]
    )
    model.add_token_merges(["\N{SNOWMAN} \N{SNOWMAN}"])
    model.add_eos_token_id(IM_END)
    model.add_add_bos_token(False)
    model.add_chat_template(TEMPLATE)
    model.write_header_to_file()
    model.write_kv_data_to_file()
    model.write_tensors_to_file()
    model.close()
    return path
