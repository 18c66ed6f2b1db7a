"""Models with random weights at published shapes. They need no download, Ray or pydantic."""

import zlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor

from specray.models.checkpoint import Weights
from specray.models.loading import build_model
from specray.models.parallel import Group
from specray.models.specs.gqa import GqaSpec, RopeSpec
from specray.models.specs.mlps import DenseSpec, MoeSpec
from specray.models.specs.model import LayerSpec, ModelSpec
from specray.worker.drafters.heads import build_head
from specray.worker.loading import choose_ops, prepare_runner
from specray.worker.runner import Runner
from specray.worker.settings import WorkerSettings
from specray_kernels import Ops

ROPE_THETA = 500_000.0


def make_rope(dim: int) -> RopeSpec:
    return RopeSpec(tuple(ROPE_THETA ** (-i / dim) for i in range(0, dim, 2)))


def llama(
    name: str, layers: int, hidden: int, inner: int, heads: int, kv_heads: int, vocab: int = 128_256
) -> ModelSpec:
    head_dim = hidden // heads
    layer = LayerSpec(GqaSpec(heads, kv_heads, head_dim, make_rope(head_dim)), DenseSpec(inner))
    return ModelSpec(
        name=name,
        revision=None,
        family="llama",
        num_embeddings=vocab,
        vocab_size=vocab,
        hidden_size=hidden,
        num_heads=heads,
        layers=(layer,) * layers,
        max_positions=8192,
        eps=1e-5,
    )


SMOLLM_135M = llama("SmolLM2-135M", 30, 576, 1536, 9, 3, vocab=49_152)
LLAMA_1B = llama("Llama-3.2-1B", 16, 2048, 8192, 32, 8)
LLAMA_8B = llama("Llama-3-8B", 32, 4096, 14336, 32, 8)
LLAMA_70B = llama("Llama-3-70B", 80, 8192, 28672, 64, 8)
TINY = llama("tiny", 2, 64, 96, 4, 2, vocab=250)


def attention_of(base: ModelSpec) -> GqaSpec:
    return cast(GqaSpec, base.layers[0].mixer)


def vary(
    spec: ModelSpec, windows: Sequence[int] | None = None, experts: bool = False, mtp: bool = False
) -> ModelSpec:
    """A variant of one of the models above. With experts or an MTP layer, it is a GLM-4.5.

    `windows` gives it one layer for each entry, with that sliding window, or none for 0. With
    `mtp`, its head is `MtpSpec("", None, variant, 0)`.
    """
    attention, mlp = attention_of(spec), spec.layers[0].mlp
    if experts:
        mlp = MoeSpec(8, 2, spec.hidden_size, renormalize=True, scoring="sigmoid", num_groups=2)
    windows = windows or [cast(GqaSpec, layer.mixer).window for layer in spec.layers]
    layers = tuple(LayerSpec(replace(attention, window=window), mlp) for window in windows)
    spec = replace(spec, family="glm4_moe" if experts or mtp else spec.family, layers=layers)
    return replace(spec, mtp_prefixes=("mtp.",), mtp_layer=layers[-1]) if mtp else spec


class RandomWeights(Weights):
    """The same on every rank. A small `drift` gives a model that mostly agrees with the first."""

    def __init__(self, device: torch.device, dtype: torch.dtype, drift: float = 0.0) -> None:
        self.dtype = dtype
        self._device = device
        self._drift = drift

    def __contains__(self, name: str) -> bool:
        return name.endswith(".weight")

    def read(
        self,
        name: str,
        shape: tuple[int, ...],
        part: tuple[slice, ...] = (),
        dtype: torch.dtype | None = None,
    ) -> Tensor:
        whole = torch.ones(shape, device=self._device)
        if len(shape) > 1 and not whole.is_meta:
            generator = torch.Generator(self._device).manual_seed(zlib.crc32(name.encode()))
            whole.normal_(0, shape[1] ** -0.5, generator=generator)
            if self._drift:
                whole *= torch.empty_like(whole).normal_(1, self._drift, generator=generator)
        return whole[part].to(dtype or self.dtype)

    def check_all_read(self, is_spare: Callable[[str], bool]) -> None:
        pass


def make_settings(spec: ModelSpec, device: str, **changes: Any) -> WorkerSettings:
    settings = WorkerSettings(
        model=spec,
        device=device,
        dtype="auto",
        block_size=16,
        max_model_len=2048,
        max_num_seqs=64,
        max_num_batched_tokens=512,
        memory_fraction=0.9,
        rejection=False,
    )
    return replace(settings, **changes)


def make_runner(
    spec: ModelSpec, ops: Ops, group: Group | None = None, drift: float = 0.0, **changes: Any
) -> Runner:
    """Not yet allocated. `changes` are fields of WorkerSettings."""
    settings = make_settings(spec, ops.device.type, **changes)
    return _build_runner(settings, ops, group or Group(), drift)


def load_random_runner(settings: WorkerSettings, group: Group, num_threads: int) -> Runner:
    """As `load_runner`, with the kernels and the checks that the settings ask for."""
    ops = choose_ops(settings, getattr(torch, settings.dtype), num_threads)
    return prepare_runner(_build_runner(settings, ops, group))


def _build_runner(settings: WorkerSettings, ops: Ops, group: Group, drift: float = 0.0) -> Runner:
    dtype = ops.activation_dtype if settings.dtype == "auto" else getattr(torch, settings.dtype)
    weights = RandomWeights(ops.device, dtype, drift)
    max_len, head = settings.max_model_len, None
    model = build_model(settings.model, weights, ops, group, max_len, settings.quantization)
    if settings.head:
        head = build_head(settings.head, weights, model, max_len, settings.head_quantization)
    return Runner(model, settings, head)
