from types import SimpleNamespace

import llama_cpp
import pynvml
import pytest

from slotwise.llama import devices
from slotwise.placement import host, nvidia
from slotwise.placement.machine import Gpu, discover
from slotwise.placement.nvidia import Card
from slotwise.settings import RunnerSettings

SLOW = Card("GTX 1080 Ti", "GPU-aa11", "0000:01:00.0", 10)
FAST = Card("RTX 4090", "GPU-ab22", "0000:c1:00.0", 20)


HALF, OTHER_HALF = (Card("RTX 4090", uuid, FAST.bus_id, 10) for uuid in ("MIG-c1", "MIG-d2"))
CUT_UP = FAST._replace(free_bytes=None, instances=(HALF, OTHER_HALF))


def seen(name, card, **fields):
    return Gpu(name, 99, 99, bus_id=card.bus_id, **fields)


@pytest.fixture
def driver(monkeypatch):
    """The second of three cards is lost, and the third is cut up and gives no memory figures."""

    def get(value):
        if value is None:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_GPU_IS_LOST)
        return value

    calls = {
        "Init": lambda: None,
        "Shutdown": lambda: None,
        "DeviceGetCount": lambda: 3,
        "DeviceGetHandleByIndex": lambda index: get([SLOW, None, FAST][index]),
        "DeviceGetMemoryInfo": lambda card: SimpleNamespace(free=get(None if card == FAST else 10)),
        "DeviceGetPciInfo": lambda card: SimpleNamespace(
            domain=0, bus=int(card.bus_id[5:7], 16), device=0
        ),
        "DeviceGetMaxMigDeviceCount": lambda card: get({FAST: 3}.get(card)),
        "DeviceGetMigDeviceHandleByIndex": lambda _, index: get([HALF, None, OTHER_HALF][index]),
        "DeviceGetName": lambda card: card.name,
        "DeviceGetUUID": lambda card: card.uuid,
    }
    for name, call in calls.items():
        monkeypatch.setattr(pynvml, f"nvml{name}", call)
    monkeypatch.setattr(nvidia, "_has_driver", lambda: True)
    monkeypatch.setattr(devices, "ggml_gpus", list)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def test_a_broken_card_hides_no_other(driver):
    assert nvidia.cards() == [SLOW, CUT_UP]


@pytest.mark.parametrize(
    ("listed", "cards"),
    [
        (None, {"GPU-aa11": SLOW, "MIG-c1": HALF, "MIG-d2": OTHER_HALF}),
        ("MIG-d2,0", {"MIG-d2": OTHER_HALF, "0": SLOW}),
        ("MIG-GPU-ab22/1/0", {"MIG-GPU-ab22/1/0": CUT_UP}),
        ("MIG-e3", {}),
    ],
)
def test_mig_instances_are_cards(listed, cards):
    assert nvidia.visible([SLOW, CUT_UP], listed) == cards
    assert discover([], [SLOW, CUT_UP], listed)[1] == list(cards.values())


def test_a_build_without_the_cpus_vector_instructions_says_so(monkeypatch):
    monkeypatch.setattr(host, "cpu_flags", lambda: {"avx", "avx2", "fma"})
    monkeypatch.setattr(llama_cpp, "llama_print_system_info", lambda: b"CPU : AVX = 1 | FMA = 1 |")
    (warning,) = devices.find_machine(RunnerSettings(gpu_layers=0))[1]
    assert "without this CPU's AVX2," in warning and "-DGGML_NATIVE=ON pip install" in warning


def test_a_driver_that_does_not_start_means_no_cards_and_no_word(driver, monkeypatch):
    def fail():
        raise pynvml.NVMLError(pynvml.NVML_ERROR_DRIVER_NOT_LOADED)

    monkeypatch.setattr(pynvml, "nvmlInit", fail)
    machine, warnings = devices.find_machine(RunnerSettings())
    assert (machine.gpus, warnings) == ((), [])


def test_cards_that_the_build_cannot_use_are_named_with_the_cure(driver):
    (warning,) = devices.find_machine(RunnerSettings())[1]
    assert "GTX 1080 Ti, RTX 4090" in warning and "-DGGML_CUDA=on pip install" in warning
    assert devices.find_machine(RunnerSettings(gpu_layers=0))[1] == []


def test_free_memory_follows_the_card_and_not_the_index():
    gpus, unusable = discover([seen("CUDA0", FAST), seen("CUDA1", SLOW)], [SLOW, FAST], None)
    assert ([gpu.free_bytes for gpu in gpus], unusable) == ([20, 10], [])
    # CUDA counts the fastest card first, and the driver counts along the bus.
    gpus, unusable = discover([seen("CUDA0", FAST)], [SLOW, FAST], "0")
    assert ([gpu.free_bytes for gpu in gpus], unusable) == ([20], [])


@pytest.mark.parametrize(
    ("listed", "cards"),
    [
        (None, [SLOW, FAST]),
        ("1, 0", [FAST, SLOW]),
        ("GPU-ab", [FAST]),
        ("GPU-aa11,7,1", [SLOW]),
        ("GPU-a", []),
        ("-1", []),
        ("", []),
    ],
)
def test_hidden_cards_are_neither_used_nor_named(listed, cards):
    assert discover([], [SLOW, FAST], listed) == ((), cards)
    gpus, _ = discover([seen("Vulkan0", SLOW), seen("Vulkan1", FAST)], [SLOW, FAST], listed)
    assert {gpu.bus_id for gpu in gpus} == {card.bus_id for card in cards}


def test_a_card_counts_once_and_an_integrated_gpu_only_alone():
    integrated = Gpu("Vulkan1", 5, 5, unified=True)
    gpus, _ = discover([seen("CUDA0", FAST), seen("Vulkan0", FAST), integrated], [FAST], None)
    assert [gpu.name for gpu in gpus] == ["CUDA0"]
    assert discover([integrated], [], None) == ((integrated,), [])
