"""Models with random weights at published shapes. They need no download, Ray or pydantic."""

import zlib
from collections.abc import Callable

import torch
from torch import Tensor

from specray.models.checkpoint import Weights
from specray.models.decoder import Decoder
from specray.models.heads import HEADS
from specray.models.loader import ShardLoader
from specray.models.parallel import Group
from specray.models.spec import ModelSpec
from specray.worker.runner import Runner
from specray.worker.settings import WorkerSettings
from specray_kernels import Ops

ROPE_THETA = 500_000.0


def llama(
    name: str, layers: int, hidden: int, inner: int, heads: int, kv_heads: int, vocab: int = 128_256
) -> ModelSpec:
    head_dim = hidden // heads
    return ModelSpec(
        name=name,
        revision=None,
        num_embeddings=vocab,
        vocab_size=vocab,
        hidden_size=hidden,
        intermediate_size=inner,
        num_heads=heads,
        num_kv_heads=kv_heads,
        head_dim=head_dim,
        windows=(0,) * layers,
        max_positions=8192,
        eps=1e-5,
        rope_frequencies=tuple(ROPE_THETA ** (-i / head_dim) for i in range(0, head_dim, 2)),
    )


LLAMA_1B = llama("Llama-3.2-1B", 16, 2048, 8192, 32, 8)
LLAMA_8B = llama("Llama-3-8B", 32, 4096, 14336, 32, 8)
LLAMA_70B = llama("Llama-3-70B", 80, 8192, 28672, 64, 8)
TINY = llama("tiny", 2, 64, 96, 4, 2, vocab=250)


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
        if len(shape) == 2 and not whole.is_meta:
            generator = torch.Generator(self._device).manual_seed(zlib.crc32(name.encode()))
            whole.normal_(0, shape[1] ** -0.5, generator=generator)
            if self._drift:
                whole *= torch.empty_like(whole).normal_(1, self._drift, generator=generator)
        return whole[part].to(dtype or self.dtype)

    def check_all_read(self, is_spare: Callable[[str], bool]) -> None:
        pass


def make_runner(
    spec: ModelSpec, ops: Ops, group: Group | None = None, drift: float = 0.0, **changes: object
) -> Runner:
    """Not yet allocated. `changes` are fields of WorkerSettings."""
    defaults = {
        "model": spec,
        "device": ops.device.type,
        "dtype": "auto",
        "block_size": 16,
        "max_model_len": 2048,
        "max_num_seqs": 64,
        "max_num_batched_tokens": 512,
        "memory_fraction": 0.9,
        "rejection": False,
    }
    settings = WorkerSettings(**defaults | changes)
    weights = RandomWeights(ops.device, ops.activation_dtype, drift)
    common = weights, ops, group or Group(), settings.max_model_len
    model, head = Decoder(ShardLoader(spec, *common, settings.quantization)), None
    if own := settings.head:
        head = HEADS[type(own)](own, ShardLoader(own.model, *common), model)
    return Runner(model, settings, head)
