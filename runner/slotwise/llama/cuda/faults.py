"""Blames the GPU kernels for a failure in their code, so that the next runner does without them."""

import ctypes
import os
import signal
import threading
from types import TracebackType

from slotwise.kernels.cuda.device import DeviceFault
from slotwise_protocol.errors import KERNEL_FAULT_STATUS, ErrorCode, SlotwiseError

_CRASHES = signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGABRT


class Blame:
    """A context for the step thread's calls into the kernels, their compiler and the driver."""

    def __init__(self) -> None:
        self._thread: int | None = None
        # While the model loads, all threads work for the kernels.
        self.loading = True
        self._handler = ctypes.CFUNCTYPE(None, ctypes.c_int)(self._on_crash)

    def catch_crashes(self) -> None:
        for number in _CRASHES:
            ctypes.CDLL(None).signal(number, self._handler)

    def __enter__(self) -> None:
        self._thread = threading.get_ident()

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._thread = None
        if isinstance(error, Exception) and not isinstance(error, SlotwiseError | MemoryError):
            why = str(error) if isinstance(error, DeviceFault) else repr(error)[:500]
            message = f"slotwise's GPU kernels failed: {why}"
            raise SlotwiseError(ErrorCode.KERNEL_FAULT, message) from error

    def _on_crash(self, number: int) -> None:
        if self.loading or self._thread == threading.get_ident():
            os._exit(KERNEL_FAULT_STATUS)
        # The signal comes again, and then ends the process as it would have.
        ctypes.CDLL(None).signal(number, None)
        signal.pthread_kill(threading.get_ident(), number)
