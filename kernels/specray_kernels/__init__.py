"""The ops of a decoder and its sampler: one interface, one implementation per kind of device."""

import warnings

import torch

from specray_kernels.interface import Heads, Matrix, Ops, Ragged
from specray_kernels.reference import ReferenceOps

__all__ = ["Heads", "Matrix", "Ops", "Ragged", "select_ops"]


def select_ops(device: torch.device, dtype: torch.dtype, num_threads: int) -> Ops:
    """The fastest back end for weights of `dtype` on `device`."""
    if device.type != "cpu":
        return ReferenceOps(device, dtype)
    try:
        from specray_kernels.cpu import CpuOps
    except ImportError as error:
        warnings.warn(
            f"specray's CPU kernels are not built ({error}), so PyTorch's run instead, on which "
            "speculation gains nothing. Install a C compiler, then reinstall specray.",
            stacklevel=2,
        )
        torch.set_num_threads(num_threads)
        return ReferenceOps()
    return CpuOps(num_threads)
