import pytest
import torch

from specray_kernels.reference import ReferenceOps
from tests.support.backends import TRITON_DEVICES, OnDevice, triton_ops

LEVELS = ("portable", "avx2", "avx512")  # not imported, so that GPU tests need no compiler


@pytest.fixture(autouse=True)
def _seeded_and_poisoned():
    """In deterministic mode `empty` gives NaN, so an output that a kernel skips is noticed."""
    torch.manual_seed(0)
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


def _cpu_ops(name):
    from specray_kernels.cpu import CpuOps

    if (ops := CpuOps(2, name)).name != name:
        pytest.skip(f"needs a processor with {name}")
    return ops


@pytest.fixture(params=LEVELS)
def cpu_ops(request):
    return _cpu_ops(request.param)


@pytest.fixture(params=TRITON_DEVICES)
def device(request):
    return request.param


def _make_ops(name):
    if name == "reference":
        return ReferenceOps()
    return _cpu_ops(name) if name in LEVELS else OnDevice(triton_ops(name))


@pytest.fixture(params=[*LEVELS, *TRITON_DEVICES])
def ops(request):
    """Each back end but the reference."""
    return _make_ops(request.param)


@pytest.fixture(params=["reference", *LEVELS, *TRITON_DEVICES])
def any_ops(request):
    """Each back end, for tests whose oracle is not the reference."""
    return _make_ops(request.param)
