from types import SimpleNamespace

import pytest

from slotwise.supervisor import manager
from slotwise_protocol.messages import DeviceMemory

GIB = 1 << 30


def loaded(mapped_gib, *gpus, reserved_gib=0):
    """Each GPU is what the model found free on it and what it took, in GiB."""
    devices = [
        DeviceMemory(f"CUDA{index}", "", free * GIB, int(used > 0), used * GIB, 0, 0)
        for index, (free, used) in enumerate([*gpus, (0, 0)])
    ]
    return SimpleNamespace(
        mapped_bytes=mapped_gib * GIB, reserved_bytes=reserved_gib * GIB, devices=devices
    )


@pytest.mark.parametrize(
    ("others", "most_gib"),
    [
        ([loaded(0)], 15),
        ([loaded(6), loaded(3)], 6),
        ([loaded(6, reserved_gib=4)], 5),
        ([loaded(1, (24, 10)), loaded(1, (14, 8))], 5),
        ([loaded(1, (24, 20), (24, 0))], 27),
    ],
)
def test_a_newcomer_fits_in_what_loaded_models_leave(monkeypatch, others, most_gib):
    monkeypatch.setattr(manager, "free_memory_bytes", lambda: 16 * GIB)
    assert manager._fits(most_gib * GIB, others)
    assert not manager._fits(most_gib * GIB + 1, others)
