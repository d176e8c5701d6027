"""NVIDIA's cards as their driver reports them, whatever this build of ggml can use."""

import ctypes
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple


class Card(NamedTuple):
    name: str
    uuid: str
    bus_id: str
    # None where the driver does not say, as for a card that is cut into MIG instances.
    free_bytes: int | None
    # Its MIG instances. CUDA shows these in place of the card.
    instances: tuple["Card", ...] = ()


def cards() -> list[Card]:
    """In the order of the PCI bus. With no driver there are none."""
    if not _has_driver():
        return []
    import pynvml  # type: ignore[import-untyped]

    def read(handle: object, bus_id: str) -> Card:
        free_bytes = None
        with suppress(pynvml.NVMLError):
            free_bytes = pynvml.nvmlDeviceGetMemoryInfo(handle).free
        name, uuid = pynvml.nvmlDeviceGetName(handle), pynvml.nvmlDeviceGetUUID(handle)
        return Card(name, uuid, bus_id, free_bytes)

    def instances(handle: object, bus_id: str) -> Iterator[Card]:
        with suppress(pynvml.NVMLError):
            for index in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(handle)):
                # An index that has no instance is an error.
                with suppress(pynvml.NVMLError):
                    yield read(pynvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, index), bus_id)

    found = []
    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        for index in range(pynvml.nvmlDeviceGetCount()):
            # One card that has fallen off the bus hides no other.
            with suppress(pynvml.NVMLError):
                handle = pynvml.nvmlDeviceGetHandleByIndex(index)
                # NVML's own text has a longer domain than ggml's, and capitals.
                pci = pynvml.nvmlDeviceGetPciInfo(handle)
                bus_id = f"{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}.0"
                card = read(handle, bus_id)
                found.append(card._replace(instances=tuple(instances(handle, bus_id))))
        pynvml.nvmlShutdown()
    return found


def visible(cards: list[Card], listed: str | None) -> dict[str, Card]:
    """Reads CUDA_VISIBLE_DEVICES as CUDA does: the first entry that names no card ends it.

    Each card is under the user's own entry, as CUDA's indexes need not be the driver's.
    """
    usable = [each for card in cards for each in card.instances or [card]]
    if listed is None:
        return {card.uuid: card for card in usable}
    chosen = {}
    for entry in map(str.strip, listed.split(",")):
        if entry.isdecimal():
            named = cards[int(entry) : int(entry) + 1]
        else:
            # Older drivers name an instance by its card, as in MIG-GPU-uuid/1/0.
            uuid = entry.partition("/")[0].replace("MIG-GPU-", "GPU-")
            named = [card for card in {*cards, *usable} if uuid and card.uuid.startswith(uuid)]
        if len(named) != 1:
            break
        chosen[entry] = named[0]
    return chosen


def seeing_only(cards: Sequence[str]) -> dict[str, str] | None:
    """An environment for a child, which would otherwise put a CUDA context on every card."""
    return os.environ | {"CUDA_VISIBLE_DEVICES": ",".join(cards)} if cards else None


def _has_driver() -> bool:
    """Spares most machines the import of pynvml."""
    try:
        ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return False
    return True
