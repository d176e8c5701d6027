"""NVIDIA's cards as their driver reports them, whatever this build of ggml can use."""

import ctypes
import os
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple


class Card(NamedTuple):
    name: str
    uuid: str
    bus_id: str
    # None where the driver does not say, as for a card that is cut into MIG instances.
    free_bytes: int | None


def cards() -> list[Card]:
    """In the order of the PCI bus. With no driver there are none."""
    if not _has_driver():
        return []
    import pynvml  # type: ignore[import-untyped]

    found = []
    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        for index in range(pynvml.nvmlDeviceGetCount()):
            # One card that has fallen off the bus hides no other.
            with suppress(pynvml.NVMLError):
                handle = pynvml.nvmlDeviceGetHandleByIndex(index)
                free_bytes = None
                with suppress(pynvml.NVMLError):
                    free_bytes = pynvml.nvmlDeviceGetMemoryInfo(handle).free
                # NVML's own text has a longer domain than ggml's, and capitals.
                pci = pynvml.nvmlDeviceGetPciInfo(handle)
                bus_id = f"{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}.0"
                name, uuid = pynvml.nvmlDeviceGetName(handle), pynvml.nvmlDeviceGetUUID(handle)
                found.append(Card(name, uuid, bus_id, free_bytes))
        pynvml.nvmlShutdown()
    return found


def visible(cards: list[Card], listed: str | None) -> dict[str, Card]:
    """Reads CUDA_VISIBLE_DEVICES as CUDA does: the first entry that names no card ends it.

    Each card is under the user's own entry, as CUDA's indexes need not be the driver's.
    """
    if listed is None:
        return {card.uuid: card for card in cards}
    chosen = {}
    for entry in map(str.strip, listed.split(",")):
        if entry.isdecimal():
            named = cards[int(entry) : int(entry) + 1]
        else:
            named = [card for card in cards if entry and card.uuid.startswith(entry)]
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
