"""What libllama really allocated for a model, in the form of its plan."""

from collections import Counter

from msgspec.structs import replace

from slotwise.llama.context import Context
from slotwise.llama.model import Model
from slotwise_protocol.messages import DeviceMemory


def allocated(model: Model, context: Context | None) -> list[DeviceMemory]:
    pool = context.pool_buffers if context else Counter()
    compute = context.compute_buffers if context else Counter()
    return [
        replace(
            device,
            weights_bytes=model.buffers[device.name],
            pool_bytes=pool[device.name],
            compute_bytes=compute[device.name],
        )
        for device in model.plan.devices
    ]
