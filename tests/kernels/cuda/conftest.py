"""The tests run under Triton's interpreter, or with SLOTWISE_TEST_GPU=1 on the first card."""

import os
from dataclasses import replace

import pytest

ON_GPU = bool(os.environ.get("SLOTWISE_TEST_GPU"))
if not ON_GPU:
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture
def device():
    if ON_GPU:
        from slotwise.kernels.cuda.driver import Gpu

        return Gpu(0)
    from slotwise.kernels.cuda.interpreter import Interpreter

    return Interpreter()


@pytest.fixture(autouse=True)
def quick_interpreter(monkeypatch):
    """It would patch Triton again at each call of a helper, and compute checks that it drops."""
    if ON_GPU:
        yield
        return
    import triton.language as tl
    from triton.runtime import interpreter

    builder, helper = interpreter.interpreter_builder, interpreter.InterpretedFunction
    monkeypatch.setattr(builder, "options", replace(builder.options, sanitize_overflow=False))
    monkeypatch.setattr(helper, "__call__", lambda f, *args, **named: f.rewrite()(*args, **named))
    patches = interpreter._patch_lang(tl.max.fn)
    yield
    patches.restore()
