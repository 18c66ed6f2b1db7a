"""The Triton back end: compiled where there is a GPU, and under its interpreter elsewhere."""

import dataclasses

import pytest
import torch

from specray_kernels import KernelOptions

TRITON_DEVICES = [
    pytest.param(
        "cpu",
        id="interpreted",
        marks=pytest.mark.skipif(torch.cuda.is_available(), reason="the kernels are compiled here"),
    ),
    pytest.param("cuda", marks=pytest.mark.gpu),
]


def triton_ops(device, dtype=torch.float32, **options):
    pytest.importorskip("triton")
    from specray_kernels.gpu import TritonOps
    from tests.support.interpreter import correct_interpreter

    ops = TritonOps(device, dtype, KernelOptions(**options))
    if device == "cpu":
        # Few splits, since the interpreter runs each program in turn.
        ops.chip = ops.chip._replace(num_multiprocessors=1)
        correct_interpreter()
    return ops


class OnDevice:
    """Lets a test keep its tensors on the CPU: arguments go to the device, changes come back."""

    def __init__(self, ops):
        self._ops = ops

    def __getattr__(self, name):
        def call(*arguments):
            moved = [move(argument, self._ops.device) for argument in arguments]
            result = getattr(self._ops, name)(*moved)
            _copy_back(arguments, tuple(moved))
            return move(result, "cpu")

        return call


def _copy_back(original, moved):
    if dataclasses.is_dataclass(original):
        _copy_back(_fields(original), _fields(moved))
    elif isinstance(original, tuple):
        for pair in zip(original, moved, strict=True):
            _copy_back(*pair)
    elif isinstance(original, torch.Tensor):
        original.copy_(moved)


def _fields(record):
    return tuple(getattr(record, field.name) for field in dataclasses.fields(record))


def move(value, device):
    if dataclasses.is_dataclass(value):
        return type(value)(*move(_fields(value), device))
    if isinstance(value, tuple):
        return tuple(move(each, device) for each in value)
    if not isinstance(value, torch.Tensor) or value.device.type == torch.device(device).type:
        return value
    return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=device).copy_(
        value
    )
