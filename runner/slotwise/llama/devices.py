"""The GPUs that this build of ggml can use."""

import ctypes
import os
import platform
from ctypes import c_char_p, c_size_t, c_void_p

from slotwise.llama.build import build_warnings
from slotwise.llama.log import BUFFER_DEVICES
from slotwise.llama.native import REINSTALL, backend_function, call, cpu_library, ggml
from slotwise.placement import host, nvidia
from slotwise.placement.machine import Gpu, Machine, discover
from slotwise.settings import RunnerSettings
from slotwise_protocol.errors import ErrorCode, SlotwiseError

_GPU, _INTEGRATED_GPU = 1, 2


class _Properties(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("description", c_char_p),
        ("free_bytes", c_size_t),
        ("total_bytes", c_size_t),
        ("type", ctypes.c_int),
        ("bus_id", c_char_p),
        ("abilities", ctypes.c_bool * 64),
    )


def device_named(name: str) -> c_void_p:
    return ggml("backend_dev_by_name", name.encode())


def find_machine(settings: RunnerSettings) -> tuple[Machine, list[str]]:
    """With warnings for the devices and instructions that this build leaves unused."""
    gpus: tuple[Gpu, ...] = ()
    warnings = build_warnings()
    if settings.gpu_layers != 0:
        warnings += _add_rpc_servers()
        # ggml goes first, so that the driver's figures include the CUDA context that it makes.
        devices = ggml_gpus()
        gpus, unusable = discover(devices, nvidia.cards(), os.environ.get("CUDA_VISIBLE_DEVICES"))
        warnings += [_advice(unusable)] if unusable else []
    host_bytes = host.free_memory_bytes() - settings.others_bytes
    machine = Machine(host_bytes, settings.threads or host.usable_cores(), gpus)
    return machine, warnings


def _add_rpc_servers() -> list[str]:
    """Gives ggml the devices of the llama.cpp RPC servers in SLOTWISE_RPC. Warns of absent ones."""
    warnings = []
    for address in os.environ.get("SLOTWISE_RPC", "").replace(",", " ").split():
        if not (connect := backend_function("RPC", "rpc_add_server")):
            cure = f"CMAKE_ARGS=-DGGML_RPC=ON {REINSTALL}"
            message = f"SLOTWISE_RPC needs a llama-cpp-python with RPC. To rebuild: {cure}"
            raise SlotwiseError(ErrorCode.LOAD_FAILED, message)
        if server := ctypes.CFUNCTYPE(c_void_p, c_char_p)(connect)(address.encode()):
            ggml("backend_register", c_void_p(server))
        else:
            warnings.append(f"the RPC server at {address} does not answer, so it is not used")
    return warnings


def ggml_gpus() -> list[Gpu]:
    gpus = []
    for index in range(ggml("backend_dev_count").value or 0):
        device, found = ggml("backend_dev_get", c_size_t(index)), _Properties()
        ggml("backend_dev_get_props", device, ctypes.byref(found))
        if found.type in (_GPU, _INTEGRATED_GPU):
            name, description, bus_id = (
                (text or b"").decode(errors="replace")
                for text in (found.name, found.description, found.bus_id)
            )
            buffers = ggml("backend_dev_buffer_type", device)
            BUFFER_DEVICES[call("backend_buft_name", buffers, to=c_char_p).decode()] = name
            # Metal calls Apple silicon a GPU with memory of its own.
            apple = name.startswith("MTL") and platform.machine() == "arm64"
            unified = apple or found.type == _INTEGRATED_GPU
            sizes = found.free_bytes, found.total_bytes
            gpus.append(Gpu(name, *sizes, description, bus_id, unified))
    return gpus


def _advice(cards: list[nvidia.Card]) -> str:
    names = ", ".join(dict.fromkeys(card.name for card in cards))
    if ggml("backend_reg_by_name", b"CUDA"):
        cause = "CUDA does not start. Update the driver, or rebuild with a toolkit that it supports"
    elif cpu_library().with_name("libggml-cuda.so").exists():
        # A portable build passes over a back end whose libraries are missing.
        cause = "CUDA's libraries do not load. Install the toolkit of this build, or rebuild"
    else:
        cause = "llama-cpp-python was built without CUDA. To rebuild"
    return f"the GPU ({names}) is not used, as {cause}: CMAKE_ARGS=-DGGML_CUDA=on {REINSTALL}"
