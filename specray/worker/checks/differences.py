"""How far the results of one op are from those of its reference."""

import dataclasses
import math
from typing import Any

import torch
from torch import Tensor

from specray_kernels import Acceptance, Batch, Table

# These choose among nearly equal numbers, so rounding may change a few of their rows.
_CHOOSING = "route", "select_keys", "sample", "rank", "reject"
_FORGIVEN_SHARE = 1 / 8


def tensors_in(value: Any) -> list[Tensor]:
    """Those that an op may write. Weights and a `Ragged` are only read."""
    if isinstance(value, Table | Batch | Acceptance):
        value = tuple(getattr(value, field.name) for field in dataclasses.fields(value))
    if isinstance(value, tuple):
        return [tensor for each in value for tensor in tensors_in(each)]
    return [value] if isinstance(value, Tensor) else []


def copy_argument(value: Any) -> Any:
    if isinstance(value, Table | Batch):
        fields = (getattr(value, field.name) for field in dataclasses.fields(value))
        return type(value)(*map(copy_argument, fields))
    return value.clone() if isinstance(value, Tensor) else value


def measure_error(op: str, actual: tuple[Any, ...], expected: tuple[Any, ...]) -> float:
    """From 0 to 1, for the worst row. Both are a call's result, and then its arguments after it."""
    errors = [0.0]
    for own, other in zip(_outputs(op, actual), _outputs(op, expected), strict=True):
        if own.shape != other.shape or own.dtype != other.dtype:
            return 1.0
        if own.numel():
            rows = _row_errors(own, other).sort().values
            num_forgiven = math.ceil((len(rows) - 1) * _FORGIVEN_SHARE) if op in _CHOOSING else 0
            errors.append(float(rows[-1 - num_forgiven]))
    return max(errors)


def _outputs(op: str, call: tuple[Any, ...]) -> list[Tensor]:
    if op in ("truncate", "reject"):  # only the distribution matters, not its far tail
        return [call[1].softmax(dim=1)]
    if op == "rope_store":  # it may leave anything where the keys and values were
        _, qkv, heads, _, cache, _ = call
        return [qkv[:, : heads.num_heads * heads.head_dim], cache]
    return tensors_in(call[0] if op == "rank" else call)  # `rank` may overwrite its logits


def _row_errors(actual: Tensor, expected: Tensor) -> Tensor:
    """Relative to the row's length, or to the mean length if the row's terms have cancelled."""
    width = actual.shape[-1] if actual.dim() > 1 else 1
    actual, expected = actual.reshape(-1, width), expected.reshape(-1, width)
    if not actual.is_floating_point():
        return (actual != expected).any(dim=1).float()
    actual, expected = actual.float(), expected.float()
    same = (actual == expected) | (actual.isnan() & expected.isnan())
    distances: Tensor = (actual - expected).masked_fill_(same, 0).norm(dim=1)
    lengths = expected.nan_to_num(0, 0, 0).norm(dim=1)
    lengths = torch.maximum(lengths, lengths.mean()).clamp(min=1e-20)
    return (distances / lengths).nan_to_num(1, 1).clamp(max=1)
