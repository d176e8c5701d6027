"""Small vocabularies, loaded by libllama without any weights."""

import llama_cpp
from gguf import GGUFValueType, GGUFWriter, TokenType

import slotwise.llama.log  # noqa: F401 (silences libllama)

UNK, BOS, EOS, IM_START, IM_END, THINK, FRAME = range(7)
_SPECIALS = {
    "<unk>": TokenType.UNKNOWN,
    "<s>": TokenType.CONTROL,
    "</s>": TokenType.CONTROL,
    "<|im_start|>": TokenType.CONTROL,
    "<|im_end|>": TokenType.CONTROL,
    "<think>": TokenType.USER_DEFINED,
    "<|frame|>": TokenType.USER_DEFINED,
    "   ": TokenType.USER_DEFINED,
    "<|endoftext|>": TokenType.CONTROL,
}
_MERGES = ["▁ t", "h e", "▁t he", "▁ a", "\n \n", "< |", "| >"]


def load_vocabulary(path, kind="llama", *, without_bytes=(), name="small", **metadata):
    """`kind` is "llama" for SentencePiece or "gpt2" for BPE. The model lives until exit."""
    words = [*"▁thea\n<|>é", *(merge.replace(" ", "") for merge in _MERGES)]
    tokens = {
        **_SPECIALS,
        **{f"<0x{byte:02X}>": TokenType.BYTE for byte in range(256) if byte not in without_bytes},
        **dict.fromkeys(words, TokenType.NORMAL),
    }
    writer = GGUFWriter(path, "llama")
    writer.add_name(name)
    writer.add_tokenizer_model(kind)
    writer.add_token_list(list(tokens))
    writer.add_token_types(list(tokens.values()))
    writer.add_token_scores([-float(rank) for rank in range(len(tokens))])
    writer.add_token_merges(_MERGES)
    writer.add_bos_token_id(BOS)
    writer.add_eos_token_id(EOS)
    for key, value in metadata.items():
        writer.add_key_value(f"tokenizer.ggml.{key}", value, GGUFValueType.get_type(value))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    params = llama_cpp.llama_model_default_params()
    params.vocab_only = True
    model = llama_cpp.llama_model_load_from_file(bytes(path), params)
    assert model
    return model
