from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class KernelOptions:
    """The choices that change what the kernels compute, and not only how fast."""

    # A row gets the same bits in any batch. The C kernels always give that.
    batch_invariant: bool = False
    # On a CPU, bfloat16 weights multiply bfloat16 activations, as they always do on a GPU.
    bfloat16_products: bool = False
    # On a GPU, FP8 weights multiply FP8 activations, which are scaled by row.
    fp8_products: bool = False
