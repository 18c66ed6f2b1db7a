"""Qwen3-MoE: Qwen3's attention, and in most or all layers, experts behind a softmax router."""

from dataclasses import replace
from typing import Any

from specray.models.families.qwen3 import Qwen3
from specray.models.mlps import Mlp
from specray.models.mlps.dense import DenseMlp
from specray.models.mlps.experts import Moe, Router, load_experts
from specray.models.sharding import ShardLoader
from specray.models.specs.mlps import DenseSpec, MoeSpec
from specray.models.specs.model import LayerSpec


class Qwen3Moe(Qwen3):
    architecture = "Qwen3MoeForCausalLM"
    model_type = "qwen3_moe"

    def read_layers(self, config: Any) -> list[LayerSpec]:
        moe = MoeSpec(
            num_experts=config.num_experts,
            top_k=config.num_experts_per_tok,
            intermediate_size=config.moe_intermediate_size,
            renormalize=config.norm_topk_prob,
        )
        dense, step = config.mlp_only_layers or (), config.decoder_sparse_step
        return [
            layer if index in dense or (index + 1) % step else replace(layer, mlp=moe)
            for index, layer in enumerate(super().read_layers(config))
        ]

    def load_mlp(self, loader: ShardLoader, name: str, spec: DenseSpec | MoeSpec) -> Mlp:
        if isinstance(spec, DenseSpec):
            return DenseMlp(loader, name, spec)
        router = Router(loader, f"{name}.gate", spec)
        return Moe(loader.ops, router, load_experts(loader, f"{name}.experts", spec))
