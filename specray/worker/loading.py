"""From a worker's settings to its loaded models."""

from dataclasses import replace

import torch

from specray.errors import ConfigError, WeightsDoNotFitError
from specray.models import hub
from specray.models.base import Model
from specray.models.checkpoint import Checkpoint
from specray.models.loading import build_model
from specray.models.parallel import Group
from specray.models.specs.fallback import FallbackSpec
from specray.worker import resources
from specray.worker.checks.collectives import check_collectives, prepare_collectives
from specray.worker.checks.kernels import check_kernels
from specray.worker.drafters.heads import build_head
from specray.worker.runner import Runner
from specray.worker.settings import WorkerSettings
from specray_kernels import KernelOptions, Ops, select_ops


def load_runner(
    settings: WorkerSettings, group: Group, num_threads: int, quiet: bool = True
) -> Runner:
    spec, head, max_len = settings.model, None, settings.max_model_len
    model: Model
    if isinstance(spec, FallbackSpec):
        from specray.models.fallback.loading import StateDict, load_model  # imports transformers

        tensors = StateDict(hub.fetch_weights(spec, quiet), settings.dtype)
        dtype, ops = tensors.dtype, _prepare_device(settings, tensors.dtype, group, num_threads)
        model = load_model(spec, tensors, ops, settings.quantization)
    else:
        weights = Checkpoint(hub.fetch_weights(spec, quiet), settings.dtype, spec.scheme)
        dtype, ops = weights.dtype, _prepare_device(settings, weights.dtype, group, num_threads)
        model = build_model(spec, weights, ops, group, max_len, settings.quantization)
    name = str(dtype).removeprefix("torch.")
    if own := settings.head:
        weights = Checkpoint(hub.fetch_weights(own, quiet), name, own.model.scheme, is_head=True)
        head = build_head(own, weights, model, max_len, settings.head_quantization)
    return prepare_runner(Runner(model, replace(settings, dtype=name), head))


def prepare_runner(runner: Runner) -> Runner:
    """Sets up its collectives, and makes the checks that need no graphs, on all ranks together."""
    prepare_collectives(runner)
    if runner.settings.checks_at_start:
        check_collectives(runner)
        check_kernels(runner)
    return runner


def _prepare_device(
    settings: WorkerSettings, dtype: torch.dtype, group: Group, num_threads: int
) -> Ops:
    _check_fit(settings, settings.count_weight_bytes(dtype.itemsize) // group.size)
    return choose_ops(settings, dtype, num_threads)


def choose_ops(settings: WorkerSettings, dtype: torch.dtype, num_threads: int) -> Ops:
    device, products = torch.device(settings.device), settings.activation_dtype
    in_bfloat16 = products == "bfloat16" and device.type == "cpu"
    options = KernelOptions(settings.batch_invariant, in_bfloat16, products == "fp8")
    try:
        return select_ops(device, dtype, num_threads, options)
    except NotImplementedError as error:
        if not (options.bfloat16_products or options.fp8_products):
            raise ConfigError(f"batch_invariant is set, but {error}") from error
        raise ConfigError(f"activation_dtype is {products}, but {error}; use float32") from error


def _check_fit(settings: WorkerSettings, needed: int) -> None:
    device = torch.device(settings.device)
    on_gpu = device.type == "cuda"
    missing = needed - resources.free_bytes(device, settings.memory_fraction if on_gpu else 1)
    if missing > 0:
        advice = "raise --tensor-parallel-size or --gpu-memory-utilization"
        raise WeightsDoNotFitError(
            f"the weights of {settings.model.name} need {needed / 2**30:.1f} GiB on "
            f"{resources.device_name(device)}, and {missing / 2**30:.1f} GiB are missing: "
            f"{advice if on_gpu else 'free some memory'}, or set --quantization"
        )
