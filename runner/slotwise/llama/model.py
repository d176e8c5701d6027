"""A model's weights, and what libllama knows about them."""

import ctypes
import os
from functools import cache
from pathlib import Path

import llama_cpp

from slotwise.llama.amx import amx_works
from slotwise.llama.log import GPU_BUFFERS, Log
from slotwise.settings import Settings
from slotwise_protocol.errors import ErrorCode, SlotwiseError

_BROKEN_AMX = (
    "the compiler broke llama-cpp-python's AMX kernels, so they are off and batches are several "
    "times slower. To rebuild: CXXFLAGS='-fno-dse -fno-tree-dse' "
    "pip install --force-reinstall --no-deps --no-cache-dir "
    f"llama-cpp-python=={llama_cpp.__version__}"
)


@cache
def _amx_is_broken() -> bool:
    built_in = b"AMX_INT8 = 1" in llama_cpp.llama_print_system_info()
    return built_in and not amx_works(Path(llama_cpp.llama_cpp._lib._name).parent)


class Model:
    def __init__(self, path: Path, settings: Settings) -> None:
        llama_cpp.llama_backend_init()
        params = llama_cpp.llama_model_default_params()
        params.n_gpu_layers = -1 if settings.gpu_layers is None else settings.gpu_layers
        split = (ctypes.c_float * llama_cpp.llama_max_devices())(*settings.tensor_split)
        params.tensor_split = split
        params.use_extra_bufts = not _amx_is_broken()
        pointer = llama_cpp.llama_model_load_from_file(os.fsencode(path), params)
        log = Log()
        if not pointer:
            # Running out of memory says nothing against the file.
            code = ErrorCode.LOAD_FAILED if "alloc" in log.cause else ErrorCode.BAD_MODEL
            raise SlotwiseError(code, f"cannot load {path.name}: {log.cause}")
        self.pointer = pointer
        self.name = path.name
        self.architecture = self._metadata("general.architecture")
        self.weights_bytes = llama_cpp.llama_model_size(pointer)
        self.gpu_bytes = log.buffer_bytes("model", GPU_BUFFERS)
        repacked_bytes = log.buffer_bytes("model", "AMX|CPU_REPACK")
        self.mapped_bytes = max(0, self.weights_bytes - self.gpu_bytes - repacked_bytes)
        quantized = llama_cpp.llama_model_ftype(pointer) & 1023 != llama_cpp.LLAMA_FTYPE_ALL_F32
        slowed = _amx_is_broken() and quantized and not self.gpu_bytes
        self.warnings = [_BROKEN_AMX] if slowed else []
        self.gpu_layers = sum(int(line[1]) for line in log.find(r"offloaded (\d+)/\d+ layers"))
        self.layers = llama_cpp.llama_model_n_layer(pointer)
        self.width = llama_cpp.llama_model_n_embd(pointer)
        self.parameters = llama_cpp.llama_model_n_params(pointer)
        self.trained_window = llama_cpp.llama_model_n_ctx_train(pointer)
        self.vocabulary = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(pointer))
        template = llama_cpp.llama_model_chat_template(pointer, None)
        self.chat_template = template.decode(errors="replace") if template else None
        self.pooling = int(self._metadata(f"{self.architecture}.pooling_type") or 0)
        causal = self._metadata(f"{self.architecture}.attention.causal") != "false"
        self.generates_text = causal and not self.pooling
        if (
            llama_cpp.llama_model_has_encoder(pointer)
            or llama_cpp.llama_model_is_diffusion(pointer)
            or self.pooling >= llama_cpp.LLAMA_POOLING_TYPE_RANK
        ):
            self.close()
            raise SlotwiseError(
                ErrorCode.BAD_MODEL,
                f"{self.name} is an encoder-decoder, diffusion or reranking model "
                f"({self.architecture}). slotwise runs models that continue or embed text",
            )

    @property
    def plain_attention(self) -> bool:
        return not (
            llama_cpp.llama_model_is_recurrent(self.pointer)
            or llama_cpp.llama_model_is_hybrid(self.pointer)
            or llama_cpp.llama_model_n_swa(self.pointer)
        )

    def close(self) -> None:
        llama_cpp.llama_model_free(self.pointer)

    def _metadata(self, key: str) -> str:
        value = ctypes.create_string_buffer(256)
        llama_cpp.llama_model_meta_val_str(self.pointer, key.encode(), value, len(value))
        return value.value.decode(errors="replace")
