"""The calls into ggml that llama-cpp-python does not bind."""

from ctypes import c_void_p
from typing import Any

from llama_cpp._ggml import libggml


def function(name: str) -> Any:
    return libggml[f"ggml_{name}"]


def call(name: str, *arguments: object, to: Any) -> Any:
    """Calls a function of ggml's that gives a result of the ctypes type `to`."""
    found = function(name)
    found.restype = to
    return found(*arguments)


def ggml(name: str, *arguments: object) -> c_void_p:
    """Calls a function of ggml's that gives a pointer or a size."""
    return c_void_p(call(name, *arguments, to=c_void_p))
