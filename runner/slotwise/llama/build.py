"""What is wrong with the way that llama-cpp-python was compiled."""

import re
from functools import cache

import llama_cpp

from slotwise.llama.amx import amx_works
from slotwise.llama.native import REINSTALL, cpu_library
from slotwise.placement import host

# The instructions that ggml's speed depends on, as Linux names them and as ggml does.
_VECTOR_INSTRUCTIONS = {
    "avx": "AVX",
    "avx2": "AVX2",
    "avx512f": "AVX512",
    "avx512_vnni": "AVX512_VNNI",
    "asimddp": "DOTPROD",
    "i8mm": "MATMUL_INT8",
}


def _built_with() -> set[str]:
    return set(re.findall(r"(\w+) = 1", llama_cpp.llama_print_system_info().decode()))


@cache
def amx_is_broken() -> bool:
    return "AMX_INT8" in _built_with() and not amx_works(cpu_library())


def build_warnings() -> list[str]:
    offered, used = host.cpu_flags(), _built_with()
    unused = [name for flag, name in _VECTOR_INSTRUCTIONS.items() if flag in offered]
    if unused := [name for name in unused if name not in used]:
        return [
            f"llama-cpp-python was built without this CPU's {' and '.join(unused)}, so it may be "
            f"several times slower. To rebuild: CMAKE_ARGS=-DGGML_NATIVE=ON {REINSTALL}"
        ]
    return []
