"""The GPUs that this build of ggml can use."""

import ctypes

from llama_cpp._ggml import libggml

_GPU_TYPES = (1, 2)


def free_gpu_bytes() -> int:
    libggml.ggml_backend_dev_get.restype = ctypes.c_void_p
    free_bytes = 0
    for index in range(libggml.ggml_backend_dev_count()):
        device = ctypes.c_void_p(libggml.ggml_backend_dev_get(ctypes.c_size_t(index)))
        if libggml.ggml_backend_dev_type(device) in _GPU_TYPES:
            free, total = ctypes.c_size_t(), ctypes.c_size_t()
            libggml.ggml_backend_dev_memory(device, ctypes.byref(free), ctypes.byref(total))
            free_bytes += free.value
    return free_bytes
