"""What the choice of tiles and instructions needs to know of a GPU."""

from typing import NamedTuple

import torch

LEAST_FP8_CAPABILITY = 89  # older chips have no instructions for the type


class Chip(NamedTuple):
    capability: int  # 90 for sm_90
    num_multiprocessors: int
    shared_bytes: int  # the most for one program

    @classmethod
    def of(cls, device: torch.device) -> "Chip":
        """An H100 is assumed where there is no GPU to ask."""
        if device.type != "cuda":
            return H100
        own = torch.cuda.get_device_properties(device)
        capability = 10 * own.major + own.minor
        shared_bytes = own.shared_memory_per_block_optin  # type: ignore[attr-defined]
        return cls(capability, own.multi_processor_count, shared_bytes)


H100 = Chip(90, 132, 227 * 1024)
