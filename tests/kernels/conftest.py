import pytest
import torch

from specray_kernels.cpu import CpuOps


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(params=["best", "portable"])
def cpu_ops(request):
    return CpuOps(2, portable=request.param == "portable")


@pytest.fixture
def ops(cpu_ops):
    return cpu_ops
