"""From a folder to a checked model. transformers gets the tensors, and never sees the folder."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers import logging

from specray.errors import ConfigError
from specray.models.fallback import check
from specray.models.fallback.architecture import OWN_CODE_ONLY, find_class
from specray.models.fallback.model import FallbackModel
from specray.models.fallback.packing import pack_module
from specray.models.specs.fallback import FallbackSpec
from specray.models.tensor_files import list_files
from specray_kernels import Ops
from specray_kernels.reference import ReferenceOps

_FLOATS = (torch.float32, torch.float16, torch.bfloat16)
_MAPPING_BYTES, _SMALL_BYTES = 64 << 20, 1 << 20
_WRAPPER = re.compile(r"^(model\.)?(?:language|text)_model\.")
# Towers, MTP layers, and constants that earlier versions of transformers saved.
_SPARE = re.compile(r"vision|visual|audio|vqmodel|projector|mtp|inv_freq$|masked_bias$")


class StateDict:
    """A checkpoint's tensors by their stored names, mapped from their files."""

    def __init__(self, folder: Path, dtype: str = "auto") -> None:
        self.tensors: dict[str, Tensor] = {}
        for path in list_files(folder):
            try:
                self.tensors.update(_map_tensors(path))
            except (OSError, SafetensorError) as error:
                raise ConfigError(f"cannot read {path}: {error}") from None
        floats = [each for each in self.tensors.values() if each.dtype in _FLOATS]
        stored = max(floats, key=Tensor.numel).dtype if floats else torch.float32
        self.dtype: torch.dtype = stored if dtype == "auto" else getattr(torch, dtype)


def load_model(
    spec: FallbackSpec, weights: StateDict, ops: Ops, quantization: str | None = None
) -> FallbackModel:
    """It empties `weights`, so that each tensor is freed once it is packed."""
    try:
        module = _load_module(spec, weights)
        prompts = check.make_prompts(spec.vocab_size)
        with check.in_float32(module, ops.device) as called:
            expected = module(input_ids=prompts.to(ops.device), use_cache=False).logits
            expected = expected[:, :, : spec.vocab_size].float().cpu()
            unpacked = FallbackModel(spec, module, ReferenceOps(ops.device))
            check.compare(check.run_paged(unpacked, prompts), expected)
        pack_module(module, called, ops, spec.vocab_size, quantization)
        model = FallbackModel(spec, module, ops)
        logits = check.run_paged(model, prompts)
        if ops.activation_dtype == torch.float32 and not quantization:
            check.compare(logits, expected)
        elif not logits.isfinite().all():
            raise ConfigError(f"its logits overflow in {ops.activation_dtype}; set --dtype")
    except Exception as error:  # a module can fail in any way
        cause = error if isinstance(error, ConfigError) else repr(error)
        raise ConfigError(f"cannot serve {spec.name} ({spec.model_type}): {cause}") from error
    return model


def _load_module(spec: FallbackSpec, weights: StateDict) -> Any:
    """The unchanged module, on the host. Most of its weights are still views of their files."""
    raw = json.loads(spec.config)
    cls, config = find_class(raw)
    tensors, weights.tensors = weights.tensors, {}
    if config.model_type != spec.model_type:
        tensors = {_WRAPPER.sub(r"\1", name): tensor for name, tensor in tensors.items()}
    for name, tensor in tensors.items():
        if name.endswith(".weight") and tensor.dtype not in _FLOATS:  # it would just be cast
            raise ConfigError(f"{name} is stored as {tensor.dtype}")
    with _quiet():
        module, report = cls.from_pretrained(
            None,
            config=config,
            state_dict=tensors,
            dtype=weights.dtype,
            use_kernels=False,
            ignore_mismatched_sizes=True,  # so that they are reported
            output_loading_info=True,
            **OWN_CODE_ONLY,
        )
    _check_report(report, config)
    return module.requires_grad_(False)


def _map_tensors(path: Path) -> Iterator[tuple[str, Tensor]]:
    """Pages that were read stay resident while any tensor of their mapping lives. So a file is
    mapped many times, and small tensors, which outlive the packing, are copied."""
    file, num_bytes = safe_open(path, framework="pt"), 0
    for name in file.offset_keys():
        if num_bytes > _MAPPING_BYTES:
            file, num_bytes = safe_open(path, framework="pt"), 0
        tensor = file.get_slice(name)[...]
        num_bytes += tensor.nbytes
        yield name, tensor.clone() if tensor.nbytes < _SMALL_BYTES else tensor


def _check_report(report: dict[str, Any], config: Any) -> None:
    """transformers fills what it did not find with random numbers, and drops what is left over."""
    if missing := report["missing_keys"]:
        raise ConfigError(f"it lacks the tensor {min(missing)}")
    if mismatched := report["mismatched_keys"]:
        name, stored, implied = min(mismatched)
        raise ConfigError(
            f"{name} has the shape {list(stored)}, but config.json implies {list(implied)}"
        )
    first = getattr(config, "num_hidden_layers", 0)
    indices = range(first, first + (getattr(config, "num_nextn_predict_layers", 0) or 0))
    mtp = tuple(f"model.layers.{index}." for index in indices)
    unread = [
        x for x in report["unexpected_keys"] if not _SPARE.search(x) and not x.startswith(mtp)
    ]
    if unread:
        raise ConfigError(
            f"it holds {len(unread)} tensors that its config.json does not account for, such as "
            f"{min(unread)}"
        )


@contextmanager
def _quiet() -> Iterator[None]:
    """Without transformers' progress bar, and its table of what `_check_report` refuses."""
    verbosity, had_bar = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bar:
            logging.enable_progress_bar()
