"""The gated delta net: linear attention with a recurrent state, after a short convolution."""

import torch
from torch import Tensor

from specray.models.base import RecurrentBuffers
from specray.models.mixers import Mixer
from specray.models.sharding import Shard, ShardLoader
from specray.models.specs.delta_net import DeltaNetSpec
from specray_kernels import DeltaNetParams, Ragged, Weight
from specray_kernels.quantized import join


class DeltaNet(Mixer):
    """Reads `in_proj_*`, `conv1d`, `A_log`, `dt_bias`, `norm` and `out_proj` under `name`.

    Ranks split the heads. The few rows of b and a steer the whole state, so publishers leave them
    unquantized, and so does this. That makes them a product of their own.
    """

    def __init__(self, loader: ShardLoader, name: str, spec: DeltaNetSpec) -> None:
        value_heads, key_heads = loader.group.share_heads(spec.num_value_heads, spec.num_key_heads)
        read_inputs = _read_grouped_inputs if spec.grouped_rows else _read_inputs
        heads = Shard(spec.num_value_heads, value_heads)
        self.cache_spec = spec.cache_of(len(key_heads), len(value_heads))
        self._ops = ops = loader.ops
        self._qkvz, self._ba = map(
            ops.pack, read_inputs(loader, name, spec, key_heads, value_heads)
        )
        self._output = loader.row_parallel(
            f"{name}.out_proj", Shard.of_heads(*heads, spec.value_dim)
        )
        channels = _share_channels(spec, key_heads, value_heads)
        self._params = DeltaNetParams(
            num_key_heads=len(key_heads),
            num_value_heads=len(value_heads),
            key_dim=spec.key_dim,
            value_dim=spec.value_dim,
            convolution=_load_convolution(loader, f"{name}.conv1d", spec, channels),
            decay_rates=loader.vector(f"{name}.A_log", heads).exp(),
            decay_biases=loader.vector(f"{name}.dt_bias", heads),
            norm=loader.vector(f"{name}.norm.weight", Shard.whole(spec.value_dim)),  # no offset
            eps=loader.spec.eps,
        )

    def forward(
        self, x: Tensor, cache: RecurrentBuffers, ragged: Ragged, rows: Tensor | None = None
    ) -> Tensor:
        x = self.store(x, cache, ragged)
        return self._ops.linear(x if rows is None else x.index_select(0, rows), self._output)

    def store(self, x: Tensor, cache: RecurrentBuffers, ragged: Ragged) -> Tensor:
        """Keeps the tokens' inputs for `commit`, and returns the heads' outputs."""
        qkvz, ba = self._ops.linear(x, self._qkvz), self._ops.linear(x, self._ba)
        return self._ops.delta_net(qkvz, ba, self._params, cache.states, cache.inputs, ragged)

    def commit(self, cache: RecurrentBuffers, ragged: Ragged, num_kept: Tensor) -> None:
        self._ops.commit_delta_net(self._params, cache.states, cache.inputs, ragged, num_kept)


def _share_channels(spec: DeltaNetSpec, key_heads: range, value_heads: range) -> list[Shard]:
    """This rank's three parts of all queries, then all keys, then all values."""
    keys = Shard.of_heads(spec.num_key_heads, key_heads, spec.key_dim)
    values = Shard.of_heads(spec.num_value_heads, value_heads, spec.value_dim)
    return [
        Shard(2 * keys.total + values.total, range(start + own.start, start + own.stop))
        for start, own in ((0, keys.own), (keys.total, keys.own), (2 * keys.total, values.own))
    ]


def _load_convolution(
    loader: ShardLoader, name: str, spec: DeltaNetSpec, channels: list[Shard]
) -> Tensor:
    """[width, this rank's channels]"""
    shape = channels[0].total, 1, spec.convolution_width
    whole = loader.weights.read(f"{name}.weight", shape, dtype=torch.float32)[:, 0].T
    parts = [whole[:, own.start : own.stop] for _, own in channels]
    return torch.cat(parts, 1).contiguous().to(loader.ops.device)


def _read_inputs(
    loader: ShardLoader, name: str, spec: DeltaNetSpec, key_heads: range, value_heads: range
) -> tuple[Weight, Weight]:
    """This rank's weights of qkvz and of ba, with their rows as `Ops.delta_net` takes them."""
    heads, hidden = Shard(spec.num_value_heads, value_heads), loader.hidden
    channels = _share_channels(spec, key_heads, value_heads)
    qkv = [loader.read(f"{name}.in_proj_qkv", part, hidden) for part in channels]
    z = loader.read(f"{name}.in_proj_z", Shard.of_heads(*heads, spec.value_dim), hidden)
    ba = [loader.read(f"{name}.in_proj_{x}", heads, hidden, quantize=False) for x in "ba"]
    return join([*qkv, z], torch.cat), join(ba, torch.cat)


def _read_grouped_inputs(
    loader: ShardLoader, name: str, spec: DeltaNetSpec, key_heads: range, value_heads: range
) -> tuple[Weight, Weight]:
    """`_read_inputs`, where each key head has its q, k, v and z together, and its b and a."""
    per_key = spec.values_per_key
    # A rank that shares its key head with others keeps only some of that head's value heads.
    kept = torch.tensor(value_heads) - key_heads.start * per_key

    def read(part: str, key_dim: int, value_dim: int, quantize: bool) -> Weight:
        sizes = [key_dim, key_dim, per_key * value_dim, per_key * value_dim]
        shard = Shard.of_heads(spec.num_key_heads, key_heads, sum(sizes))
        queries, keys, *others = torch.arange(len(shard.own)).view(-1, sum(sizes)).split(sizes, 1)
        parts = queries, keys, *(rows.reshape(-1, value_dim)[kept] for rows in others)
        weight = loader.read(f"{name}.in_proj_{part}", shard, loader.hidden, quantize)
        return weight[torch.cat([rows.flatten() for rows in parts])]

    qkvz = read("qkvz", spec.key_dim, spec.value_dim, quantize=True)
    return qkvz, read("ba", key_dim=0, value_dim=1, quantize=False)
