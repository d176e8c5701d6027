import pytest

import slotwise

SETTINGS = {"threads": 1, "slots": 4, "kv_tokens": 2048, "ctx": 512, "kv_type": "f32"}


@pytest.fixture(scope="module")
async def model(tiny_model, anyio_backend):
    async with slotwise.open(tiny_model(), **SETTINGS) as model:
        yield model


@pytest.fixture(scope="module")
def blocking(tiny_model):
    with slotwise.open(tiny_model(), **SETTINGS) as model:
        yield model
