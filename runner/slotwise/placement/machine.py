"""The memory that there is to plan for."""

from typing import NamedTuple

# Left free for what no dry run shows: cuBLAS's workspace, temporaries and CUDA graphs.
_GPU_HEADROOM_BYTES, _GPU_HEADROOM_SHARE = 512 << 20, 0.02
# Left free for the queue, the sampler and the tokenizer.
HOST_HEADROOM_BYTES = 256 << 20
HOST = "CPU"


class Gpu(NamedTuple):
    # ggml's name for it, such as CUDA0.
    name: str
    free_bytes: int
    total_bytes: int
    description: str = ""
    bus_id: str = ""
    # It takes its memory out of the host's.
    unified: bool = False

    @property
    def headroom_bytes(self) -> int:
        return _GPU_HEADROOM_BYTES + int(_GPU_HEADROOM_SHARE * self.total_bytes)


class Machine(NamedTuple):
    host_bytes: int
    threads: int
    # In the order that --tensor-split means.
    gpus: tuple[Gpu, ...] = ()
