"""Tells whether ggml's AMX kernels work, by trying one in a process that may die.

Some GCC releases, Debian 12's among them, optimise away the set-up of the AMX tiles. The library
then loads and decodes single tokens, and crashes on its first batch.
"""

import ctypes
import resource
import subprocess
import sys
from ctypes import c_float, c_int64, c_size_t, c_void_p
from pathlib import Path

_F32, _Q8_0 = 0, 8
# Large enough to use every tile.
_SIDE = 32
# A block of Q8_0: a half-precision scale of 1, then 32 weights of 1.
_ONES = b"\x00\x3c" + b"\x01" * 32


def amx_works(cpu_library: Path) -> bool:
    command = [sys.executable, "-P", __file__, str(cpu_library)]
    return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True).returncode == 0


class _InitParams(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("buffer", c_void_p), ("no_alloc", ctypes.c_bool))


def _multiply_ones(ggml: ctypes.CDLL) -> list[float]:
    def call(name: str, *arguments: object) -> c_void_p:
        function = ggml[f"ggml_{name}"]
        function.restype = c_void_p
        return c_void_p(function(*arguments))

    cpu = call("backend_cpu_reg")
    address = call("backend_reg_get_proc_address", cpu, b"ggml_backend_dev_get_extra_bufts")
    extra_types = ctypes.CFUNCTYPE(ctypes.POINTER(c_void_p), c_void_p)(address.value or 0)
    side = c_int64(_SIDE)

    packed = call("init", _InitParams(1 << 20, None, True))
    weights = call("new_tensor_2d", packed, _Q8_0, side, side)
    call("backend_alloc_ctx_tensors_from_buft", packed, c_void_p(extra_types(None)[0]))
    call("backend_tensor_set", weights, _ONES * _SIDE, c_size_t(0), c_size_t(len(_ONES) * _SIDE))

    plain = call("init", _InitParams(1 << 24, None, False))
    inputs = call("set_f32", call("new_tensor_2d", plain, _F32, side, side), c_float(1))
    product, graph = call("mul_mat", plain, weights, inputs), call("new_graph", plain)
    call("build_forward_expand", graph, product)
    call("graph_compute_with_ctx", plain, graph, 1)
    return list((c_float * _SIDE**2).from_address(call("get_data", product).value or 0))


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    sys.exit(any(round(value) != _SIDE for value in _multiply_ones(ctypes.CDLL(sys.argv[1]))))
