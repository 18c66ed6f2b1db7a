"""Decorators that keep Triton from compiling a kernel anew for other sizes or alignments."""

import inspect
from collections.abc import Callable
from typing import Any

import triton

Kernel = Callable[..., None]


def jit_specialized_on(*kept: str) -> Callable[[Kernel], Any]:
    """`triton.jit`, but only these arguments and the constants select a compilation.

    The constants' names are in upper case. A vector load needs its pointer among `kept`.
    """

    def decorate(kernel: Kernel) -> Any:
        parameters = inspect.signature(kernel).parameters
        names = [name for name in parameters if name.islower() and name not in kept]
        return triton.jit(kernel, do_not_specialize=names, do_not_specialize_on_alignment=names)

    return decorate


jit_unspecialized = jit_specialized_on()
