"""gpt-oss: attention with sinks, every other layer of it in a window, and experts with biases."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from specray.models.config_checks import require
from specray.models.config_fields import read_gqa
from specray.models.family import Family
from specray.models.layer import Layer
from specray.models.mixers.gqa import Gqa
from specray.models.mlps.experts import Moe, Router
from specray.models.sharding import Shard, ShardLoader
from specray.models.specs.gqa import GqaSpec
from specray.models.specs.mlps import MoeSpec
from specray.models.specs.model import LayerSpec
from specray_kernels import Experts, Weight
from specray_kernels.quantized import join


class GptOss(Family):
    architecture = "GptOssForCausalLM"
    model_type = "gpt_oss"

    def read_layers(self, config: Any) -> list[LayerSpec]:
        require(config, swiglu_limit=7.0, swiglu_alpha=1.702)  # the activation's constants
        moe = MoeSpec(
            num_experts=config.num_local_experts,
            top_k=config.num_experts_per_tok,
            intermediate_size=config.intermediate_size,
            renormalize=True,  # which equals its softmax over the chosen experts
            activation="gpt_oss",
        )
        bias = config.attention_bias
        attentions = read_gqa(config, qkv_bias=bias, output_bias=bias)
        return [LayerSpec(replace(attention, sinks=True), moe) for attention in attentions]

    def load_layer(self, loader: ShardLoader, name: str, mixer: GqaSpec, mlp: MoeSpec) -> Layer:
        router = Router(loader, f"{name}.mlp.router", mlp, has_bias=True)
        return Layer.load(
            loader,
            name,
            Gqa(loader, f"{name}.self_attn", mixer),
            Moe(loader.ops, router, _load_experts(loader, f"{name}.mlp.experts", mlp)),
        )


def _load_experts(loader: ShardLoader, name: str, spec: MoeSpec) -> Experts:
    """In `gate_up_proj`, each neuron has its gate's row and then its value's."""
    count, hidden, neurons = spec.num_experts, loader.hidden, loader.shard(spec.intermediate_size)
    pairs = Shard.of_heads(*neurons, 2)
    gates_first = torch.arange(len(pairs.own)).view(-1, 2).T.flatten()

    def read(part: str, index: int, outputs: Shard, inputs: Shard) -> Weight:
        return loader.read_expert(f"{name}.{part}", index, count, outputs, inputs, transposed=True)

    def read_bias(part: str, outputs: Shard) -> Tensor:
        bias = loader.weights.read(f"{name}.{part}_bias", (count, outputs.total), (), torch.float32)
        return bias[:, outputs.own.start : outputs.own.stop]

    pack = loader.ops.pack
    weights = (read("gate_up_proj", i, pairs, hidden)[gates_first] for i in range(count))
    gate_up = pack(join([*weights], torch.stack), read_bias("gate_up_proj", pairs)[:, gates_first])
    # Every rank reads this bias, so that none reports it as unread, but only one adds it.
    bias = read_bias("down_proj", hidden)
    weights = (read("down_proj", i, hidden, neurons) for i in range(count))
    down = pack(join([*weights], torch.stack), bias if loader.group.rank == 0 else None)
    return Experts(gate_up, down, spec.activation)
