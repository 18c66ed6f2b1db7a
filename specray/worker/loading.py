"""From a worker's settings to its loaded models."""

import torch

from specray.errors import ConfigError
from specray.models import hub
from specray.models.checkpoint import Checkpoint
from specray.models.loading import build_model
from specray.models.parallel import Group
from specray.worker import resources
from specray.worker.drafters.heads import build_head
from specray.worker.runner import Runner
from specray.worker.settings import WorkerSettings
from specray_kernels import select_ops


def load_runner(
    settings: WorkerSettings, group: Group, num_threads: int, quiet: bool = True
) -> Runner:
    spec, head = settings.model, None
    weights = Checkpoint(hub.fetch_weights(spec, quiet), settings.dtype, spec.scheme)
    _check_fit(settings, settings.count_weight_bytes(weights.dtype.itemsize) // group.size)
    ops = select_ops(torch.device(settings.device), weights.dtype, num_threads)
    max_len = settings.max_model_len
    model = build_model(spec, weights, ops, group, max_len, settings.quantization)
    if own := settings.head:
        dtype = str(weights.dtype).removeprefix("torch.")
        weights = Checkpoint(hub.fetch_weights(own, quiet), dtype, own.model.scheme, is_head=True)
        head = build_head(own, weights, model, max_len, settings.head_quantization)
    return Runner(model, settings, head)


def _check_fit(settings: WorkerSettings, needed: int) -> None:
    device = torch.device(settings.device)
    on_gpu = device.type == "cuda"
    missing = needed - resources.free_bytes(device, settings.memory_fraction if on_gpu else 1)
    if missing > 0:
        advice = "raise --tensor-parallel-size or --gpu-memory-utilization"
        raise ConfigError(
            f"the weights of {settings.model.name} need {needed / 2**30:.1f} GiB on "
            f"{resources.device_name(device)}, and {missing / 2**30:.1f} GiB are missing: "
            f"{advice if on_gpu else 'free some memory'}, or set --quantization"
        )
