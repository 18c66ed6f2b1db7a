"""The ops of a decoder and its sampler: one interface, one implementation per kind of device."""

import os
import warnings

import torch

from specray_kernels.interface import Ops
from specray_kernels.operands import (
    Activation,
    AttentionParams,
    DeltaNetParams,
    Experts,
    IndexerParams,
    Matrix,
    Ragged,
    RopeParams,
    Routing,
)
from specray_kernels.options import KernelOptions
from specray_kernels.quantized import Quantized, Weight
from specray_kernels.reference import ReferenceOps
from specray_kernels.table import MAX_DRAFT_NODES, Acceptance, Batch, Table

__all__ = [
    "MAX_DRAFT_NODES",
    "Acceptance",
    "Activation",
    "AttentionParams",
    "Batch",
    "DeltaNetParams",
    "Experts",
    "IndexerParams",
    "KernelOptions",
    "Matrix",
    "Ops",
    "Quantized",
    "Ragged",
    "RopeParams",
    "Routing",
    "Table",
    "Weight",
    "select_ops",
]


def select_ops(
    device: torch.device, dtype: torch.dtype, num_threads: int, options: KernelOptions | None = None
) -> Ops:
    """The fastest back end for weights of `dtype` on `device`.

    If the device cannot do what `options` ask for, NotImplementedError says why.
    """
    on_gpu, options = device.type == "cuda", options or KernelOptions()
    try:
        if on_gpu:
            from specray_kernels.gpu import TritonOps

            return TritonOps(device, dtype, options)
        from specray_kernels.cpu import CpuOps
        from specray_kernels.cpu.bfloat16 import Bfloat16Ops

        max_level = os.environ.get("SPECRAY_CPU_KERNELS") or "avx512"
        return (Bfloat16Ops if options.bfloat16_products else CpuOps)(num_threads, max_level)
    except ImportError as error:
        if options != KernelOptions():  # the reference has no options
            kind = "Triton" if on_gpu else "C"
            raise NotImplementedError(f"the {kind} kernels cannot be loaded ({error})") from error
        remedy = "Triton" if on_gpu else "a C compiler, then reinstall specray"
        warnings.warn(
            f"specray's own kernels cannot be loaded ({error}), so PyTorch's run instead, which "
            f"are much slower, above all with speculation. Install {remedy}.",
            stacklevel=2,
        )
    torch.set_num_threads(num_threads)
    return ReferenceOps(device, dtype if on_gpu else torch.float32)
