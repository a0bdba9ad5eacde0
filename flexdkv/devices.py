"""What flexdkv needs to know of a device."""

import functools
from typing import Any, NamedTuple

import torch


class Card(NamedTuple):
    capability: tuple[int, int]
    multiprocessors: int
    shared_memory: int  # the most bytes for one block of threads

    def compiles(self, dtype: torch.dtype) -> bool:
        """Triton needs Volta, and Ampere for bfloat16."""
        return self.capability >= ((8, 0) if dtype == torch.bfloat16 else (7, 0))


@functools.cache
def card_of(device: torch.device) -> Card | None:
    """The CUDA card behind a device, if there is one."""
    if device.type != "cuda":
        return None
    found: Any = torch.cuda.get_device_properties(device)
    return Card((found.major, found.minor), found.multi_processor_count, found.shared_memory_per_block_optin)
