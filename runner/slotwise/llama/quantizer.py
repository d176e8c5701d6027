"""A process that quantizes a GGUF file with libllama. It ends when its input does.

Before each tensor it prints the share that is done. The cause of a failure goes to standard error.
"""

import ctypes
import os
import re
import sys
import threading

import llama_cpp

from slotwise.llama import native  # noqa: F401  (importing it loads ggml's back ends)
from slotwise.llama.log import Log, record
from slotwise.placement.host import usable_cores

# libllama's default holds 8 GiB of a tensor at once.
_BUFFER_BYTES = 256 << 20
_TENSOR_NUMBER = re.compile(rb"\[ *(\d+)/ *(\d+)\]")


@llama_cpp.llama_log_callback  # type: ignore[untyped-decorator]
def _report(level: int, text: bytes, data: ctypes.c_void_p) -> None:
    record(level, text, data)
    if match := _TENSOR_NUMBER.match(text):
        print((int(match[1]) - 1) / int(match[2]), flush=True)


def _exit_with_parent() -> None:
    os.read(0, 1)
    os._exit(1)


def main(source: str, target: str, quant: str) -> None:
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    llama_cpp.llama_log_set(_report, ctypes.c_void_p())
    params = llama_cpp.llama_model_quantize_default_params()
    params.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{quant}")
    params.nthread, params.max_buf_size = usable_cores(), _BUFFER_BYTES
    files = os.fsencode(source), os.fsencode(target)
    if llama_cpp.llama_model_quantize(*files, ctypes.byref(params)):
        sys.exit(Log().cause)


if __name__ == "__main__":
    os.environ["GGML_NO_BACKTRACE"] = "1"  # Otherwise an abort waits for a debugger.
    main(*sys.argv[1:])
