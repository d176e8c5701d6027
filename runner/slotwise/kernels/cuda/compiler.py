"""Compiles launches for an architecture. It needs no GPU, and Triton keeps what it has compiled."""

import inspect
import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from slotwise.kernels.cuda.device import Array, Blocks, Kernel, Launch, Variant, type_name

# The most shared memory that a program may have, by architecture.
SHARED_BYTES = {80: 163 << 10, 86: 99 << 10, 89: 99 << 10, 90: 227 << 10, 120: 99 << 10}


class Binary(NamedTuple):
    cubin: bytes
    name: str
    shared_bytes: int
    # Triton adds pointers to scratch memory after the kernel's own. Ours use none.
    parameters: int


@cache
def parameters(kernel: Kernel) -> dict[str, bool]:
    """By name, whether each is a constant."""
    found = inspect.signature(kernel.fn).parameters.values()
    return {each.name: "constexpr" in str(each.annotation) for each in found}


def variant_of(launch: Launch) -> Variant:
    types, constants, aligned = [], [], []
    for (name, constant), value in zip(
        parameters(launch.kernel).items(), launch.arguments, strict=True
    ):
        if constant or value is None:
            constants.append((name, value))
        elif isinstance(value, Blocks):
            types.append((name, f"tensordesc<fp16[{value.rows}, {value.columns}]>"))
        elif isinstance(value, float):
            types.append((name, "fp32"))
        else:
            pointer = isinstance(value, Array)
            types.append((name, "*" + type_name(value.dtype) if pointer else "i32"))
            if (value.address if pointer else value) % 16 == 0:
                aligned.append(name)
    parts = tuple(types), tuple(constants), tuple(aligned)
    return Variant(launch.kernel, *parts, launch.warps, launch.stages, launch.registers)


def compile_variant(capability: int, variant: Variant) -> Any:
    """Triton's own result, whose `asm` has the code at each stage."""
    names, types = list(parameters(variant.kernel)), dict(variant.types)
    signature = {name: types.get(name, "constexpr") for name in names}
    hints = {(names.index(name),): [["tt.divisibility", 16]] for name in variant.aligned}
    source = ASTSource(variant.kernel, signature, dict(variant.constants), hints)
    # The compiler would fuse a product and a sum for some tiles and not others, which changes bits.
    options = {"enable_fp_fusion": False, "maxnreg": variant.registers}
    options |= {"num_warps": variant.warps, "num_stages": variant.stages}
    return triton.compile(source, GPUTarget("cuda", capability, 32), options)


def compile_all(capability: int, variants: Iterable[Variant]) -> dict[Variant, Binary]:
    _ensure_cache()
    distinct = list(dict.fromkeys(variants))
    # Triton lets go of the GIL for most of a compilation.
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        results = pool.map(partial(compile_variant, capability), distinct)
        return dict(zip(distinct, map(_binary, results), strict=True))


@cache
def _ensure_cache() -> TemporaryDirectory[str] | None:
    """Triton cannot do without its folder, and a container's user may have no home."""
    with suppress(OSError):
        Path(triton.knobs.cache.dir).mkdir(parents=True, exist_ok=True)
    if os.access(triton.knobs.cache.dir, os.W_OK):
        return None
    folder = TemporaryDirectory(prefix="slotwise-triton-")
    triton.knobs.cache.dir = folder.name
    return folder


def _binary(compiled: Any) -> Binary:
    count = compiled.asm["ptx"].split(".entry")[1].split(")")[0].count(".param")
    return Binary(compiled.asm["cubin"], compiled.metadata.name, compiled.metadata.shared, count)
