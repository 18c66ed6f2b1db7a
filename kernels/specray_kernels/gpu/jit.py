"""A decorator for kernels whose arguments are views of packed buffers."""

import inspect
from collections.abc import Callable
from typing import Any

import triton


def jit_unspecialized(kernel: Callable[..., None]) -> Any:
    """`triton.jit`, but one compilation serves all sizes and all alignments of pointers.

    Only the constants, whose names are in upper case, still select a compilation.
    """
    names = [name for name in inspect.signature(kernel).parameters if name.islower()]
    return triton.jit(kernel, do_not_specialize=names, do_not_specialize_on_alignment=names)
