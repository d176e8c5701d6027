"""A llama.cpp RPC server on loopback. To libllama it is a GPU with memory of its own.

It claims `claimed_mib`, refuses to allocate past `real_mib`, and keeps the bytes in use in a file.
"""

import ctypes
import socket
import subprocess
import sys
from contextlib import contextmanager
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_size_t, c_void_p
from pathlib import Path
from typing import NamedTuple

from tests.waiting import block_until


class RpcServer(NamedTuple):
    address: str
    process: subprocess.Popen
    gauge: Path

    @property
    def used_bytes(self):
        return int(block_until(self.gauge.read_text))


@contextmanager
def rpc_server(folder, claimed_mib, real_mib=None, address=None):
    with socket.create_server(("127.0.0.1", 0)) as spare:
        address = address or f"127.0.0.1:{spare.getsockname()[1]}"
    gauge = Path(folder, address)
    arguments = map(str, (address, claimed_mib, real_mib or claimed_mib, gauge))
    with subprocess.Popen([sys.executable, "-m", "tests.rpc_server", *arguments]) as process:
        try:
            block_until(lambda: _answers(address))
            yield RpcServer(address, process, gauge)
        finally:
            process.kill()


def _answers(address):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", int(address.partition(":")[2]))) == 0


def _serve(address, claimed_mib, real_mib, gauge):
    from slotwise.kernels.ggml import BufferType
    from slotwise.llama.native import backend_function, ggml

    sizes = {}
    Path(gauge).write_text("0")
    cpu = ggml("backend_dev_by_name", b"CPU")
    kind = BufferType.from_address(ggml("backend_cpu_buffer_type").value)
    Allocate, Free = CFUNCTYPE(c_void_p, c_void_p, c_size_t), CFUNCTYPE(None, c_void_p)
    ggml_allocate, ggml_free = Allocate(kind.allocate), None

    @Allocate
    def allocate(buffer_type, size_bytes):
        nonlocal ggml_free
        if sum(sizes.values()) + size_bytes > int(real_mib) << 20:
            return None
        buffer = ggml_allocate(buffer_type, size_bytes)
        # A buffer begins with the function that frees it.
        frees = c_void_p.from_address(buffer)
        ggml_free, frees.value = Free(frees.value), ctypes.cast(free, c_void_p).value
        sizes[buffer] = size_bytes
        Path(gauge).write_text(str(sum(sizes.values())))
        return buffer

    @Free
    def free(buffer):
        del sizes[buffer]
        Path(gauge).write_text(str(sum(sizes.values())))
        ggml_free(buffer)

    @CFUNCTYPE(None, c_void_p, POINTER(c_size_t), POINTER(c_size_t))
    def memory(_, free_bytes, total_bytes):
        total_bytes[0] = int(claimed_mib) << 20
        free_bytes[0] = total_bytes[0] - sum(sizes.values())

    kind.allocate = ctypes.cast(allocate, c_void_p)
    # A device begins with the functions that give its name, description and memory.
    (c_void_p * 3).from_address(cpu.value)[2] = ctypes.cast(memory, c_void_p)
    Start = CFUNCTYPE(None, c_char_p, c_char_p, c_size_t, c_size_t, POINTER(c_void_p))
    Start(backend_function("RPC", "rpc_start_server"))(address.encode(), None, 1, 1, cpu)


if __name__ == "__main__":
    _serve(*sys.argv[1:])
