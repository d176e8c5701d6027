"""python -m loadtest.race.prefill MODEL THREADS SIZE: the peak prefill rate of ggml's kernels.

It has a process of its own, so that its memory and threads are gone when the race begins.
"""

import sys
import time

import llama_cpp

import slotwise.llama.native  # noqa: F401 (it loads ggml's back ends)

# Tokens in a batch, and the sequences that they are spread over.
_BATCHES = {
    "cpu": [(128, 4), (256, 8), (512, 1), (512, 16)],
    "gpu": [(512, 1), (512, 16), (2048, 4), (2048, 32)],
}
_ROUNDS = 3
# On a large model, all the rounds would take minutes.
_BUDGET_S = 5.0


def peak_rate(path: str, threads: int, size: str) -> float:
    batches = _BATCHES[size]
    most_tokens, most_sequences = map(max, zip(*batches, strict=True))
    model_params = llama_cpp.llama_model_default_params()
    model_params.n_gpu_layers = -1
    if not (model := llama_cpp.llama_model_load_from_file(path.encode(), model_params)):
        raise SystemExit("libllama cannot load the model")
    params = llama_cpp.llama_context_default_params()
    params.n_ctx = params.n_batch = params.n_ubatch = most_tokens
    params.n_seq_max, params.kv_unified = most_sequences, True
    params.n_threads = params.n_threads_batch = threads
    if not (context := llama_cpp.llama_init_from_model(model, params)):
        raise SystemExit("libllama cannot make a context")
    batch, best = llama_cpp.llama_batch_init(most_tokens, 0, 1), 0.0
    deadline = time.perf_counter() + _BUDGET_S
    for tokens, sequences in batches * _ROUNDS:
        batch.n_tokens = tokens
        for at in range(tokens):
            batch.seq_id[at][0], batch.pos[at] = divmod(at, tokens // sequences)
            batch.token[at], batch.n_seq_id[at], batch.logits[at] = at % 256, 1, at == tokens - 1
        if memory := llama_cpp.llama_get_memory(context):
            llama_cpp.llama_memory_clear(memory, False)
        began = time.perf_counter()
        if code := llama_cpp.llama_decode(context, batch):
            raise SystemExit(f"llama_decode returned {code}")
        llama_cpp.llama_synchronize(context)
        ended = time.perf_counter()
        best = max(best, tokens / (ended - began))
        if ended > deadline:
            break
    return best


if __name__ == "__main__":
    print(peak_rate(sys.argv[1], int(sys.argv[2]), sys.argv[3]))
