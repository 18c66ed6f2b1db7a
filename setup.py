"""Builds the CPU kernels. Everything else is declared in pyproject.toml."""

from pathlib import Path

from setuptools import Extension, setup

CSRC = Path("kernels/specray_kernels/cpu/csrc")

setup(
    ext_modules=[
        Extension(
            "specray_kernels.cpu._native",
            sources=sorted(str(path) for path in CSRC.glob("*.c")),
            depends=sorted(str(path) for path in CSRC.glob("*.h")),
            # A compiler that fuses multiply-adds at will could round one row differently from the
            # next, and the text would then depend on the batch. Debug information slows the build.
            extra_compile_args=["-O3", "-g0", "-ffp-contract=off", "-pthread", "-Wno-psabi"],
            libraries=["m"],
            py_limited_api=True,
            optional=True,  # without a compiler, the PyTorch reference runs, with a warning
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
