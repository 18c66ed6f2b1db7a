"""Compares each kernel with the reference, in real steps of the loaded model.

The steps go on from the reference's result wherever a kernel fails. So one wrong kernel is not
blamed on those after it, and all ranks run the same collectives whatever each of them finds.
"""

import dataclasses
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from specray.errors import ConfigError
from specray.protocol.checks import Check
from specray.worker.checks.differences import copy_argument, measure_error, tensors_in
from specray.worker.checks.log import describe_failure
from specray.worker.checks.workload import LEAST_SEQS, LEAST_TOKENS, run_samplers, run_steps
from specray.worker.runner import Runner
from specray_kernels import Ops

OPS = [x for x in vars(Ops) if not x.startswith("_") and x not in ("pack", "record", "reference")]
# By `count_fewest_bits`, well above what rounding explains. A wrong index or mask gives about 1.
_TOLERANCES = {8: 0.15, 16: 0.05, 32: 0.002}


def check_kernels(runner: Runner) -> None:
    """Replaces the ops that fail by the reference's. All ranks must call this together."""
    ops, settings = runner.model.ops, runner.settings
    # A runner of its own leaves nothing behind in the request table that will serve.
    trial_settings = dataclasses.replace(
        settings,
        max_num_seqs=max(settings.max_num_seqs, LEAST_SEQS),
        max_num_batched_tokens=max(settings.max_num_batched_tokens, LEAST_TOKENS),
        enforce_eager=True,
        checks_at_start=False,
    )
    trial = Runner(runner.model, trial_settings, runner.head)
    comparison = _Comparison(ops, _TOLERANCES[count_fewest_bits(runner)])
    with comparison.installed():
        run_steps(trial, comparison.start_step)
        run_samplers(trial, comparison.start_step)
    checks = list(comparison.checks.values())
    for failure in runner.checks.record(checks, "PyTorch's, in eager steps"):
        setattr(ops, failure.name, getattr(comparison.reference, failure.name))
        # The reference reads tensors on the host, which a graph or a recording cannot repeat.
        ops.capturable, ops.record = False, comparison.reference.record  # type: ignore[method-assign]


def count_fewest_bits(runner: Runner) -> int:
    """Of the narrowest type to which it rounds activations or caches."""
    settings = runner.settings
    if "fp8" in (settings.activation_dtype, settings.kv_cache_dtype):
        return 8
    if settings.activation_dtype == "bfloat16":
        return 16
    return 8 * runner.model.ops.activation_dtype.itemsize


class _Comparison:
    """Stands between a model and its ops. It compares a step's first call of each shape."""

    def __init__(self, ops: Ops, tolerance: float) -> None:
        self.reference = ops.reference()
        self.checks: dict[str, Check] = {}  # by op
        self._ops = ops
        self._tolerance = tolerance
        self._seen: set[Hashable] = set()

    @contextmanager
    def installed(self) -> Iterator[None]:
        attributes = vars(self._ops)
        replaced = {name: attributes[name] for name in OPS if name in attributes}
        attributes |= {name: partial(self._call, name, getattr(self._ops, name)) for name in OPS}
        try:
            yield
        finally:
            for name in OPS:
                del attributes[name]
            attributes |= replaced

    def start_step(self) -> None:
        self._seen = set()

    def _call(self, name: str, kernel: Any, *arguments: Any) -> Any:
        reference, known = getattr(self.reference, name), self.checks.get(name)
        if known and known.problem:
            return reference(*arguments)
        if (signature := (name, _describe(arguments))) in self._seen:
            return kernel(*arguments)
        self._seen.add(signature)
        copies = tuple(map(copy_argument, arguments))
        expected = reference(*copies)
        try:
            result = kernel(*arguments)
            error = measure_error(name, (result, *arguments), (expected, *copies))
        except Exception as cause:
            self._check_device(name)
            self.checks[name] = Check("kernel", name, describe_failure(cause))
        else:
            if error <= self._tolerance:
                self.checks[name] = Check("kernel", name, None, max(error, _error_of(known)))
                return result
            self.checks[name] = Check("kernel", name, f"is off by {error:.1%}", error)
        for original, copy in zip(tensors_in(arguments), tensors_in(copies), strict=True):
            original.copy_(copy)
        return expected

    def _check_device(self, name: str) -> None:
        """After an illegal address, CUDA refuses all further work in the process."""
        try:
            if self._ops.device.type == "cuda":
                torch.cuda.synchronize()
        except RuntimeError as cause:
            raise ConfigError(f"the kernel {name} {describe_failure(cause)}") from cause


def _error_of(check: Check | None) -> float:
    return check.error or 0.0 if check else 0.0


def _describe(value: Any) -> Hashable:
    """All that can select another compiled kernel, or another branch in one."""
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype
    if dataclasses.is_dataclass(value):
        value = tuple(getattr(value, field.name) for field in dataclasses.fields(value))
    return tuple(map(_describe, value)) if isinstance(value, tuple) else value
