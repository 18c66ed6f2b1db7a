"""Kernels over rows of logits. A row gives the same bits at any place in any batch."""

from specray_kernels.gpu.sampling.best import rank, sample
from specray_kernels.gpu.sampling.rejection import reject
from specray_kernels.gpu.sampling.truncation import truncate

__all__ = ["rank", "reject", "sample", "truncate"]
