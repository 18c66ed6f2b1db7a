"""Qwen3-MoE: Qwen3's attention, and in most or all layers, experts behind a softmax router."""

from typing import Any

from specray.models.config_fields import read_dense
from specray.models.families.qwen3 import Qwen3
from specray.models.mlps import Mlp
from specray.models.mlps.dense import DenseMlp
from specray.models.mlps.experts import Moe, Router, load_experts
from specray.models.mlps.scaled import ScaledMlp
from specray.models.sharding import ShardLoader
from specray.models.specs.mlps import DenseSpec, MoeSpec


class Qwen3Moe(Qwen3):
    architecture = "Qwen3MoeForCausalLM"
    model_type = "qwen3_moe"

    def read_mlp(self, config: Any, index: int) -> DenseSpec | MoeSpec:
        dense = read_dense(config)
        if index in (config.mlp_only_layers or ()) or (index + 1) % config.decoder_sparse_step:
            return dense
        moe = MoeSpec(
            num_experts=config.num_experts,
            top_k=config.num_experts_per_tok,
            intermediate_size=config.moe_intermediate_size,
            renormalize=config.norm_topk_prob,
        )
        return moe if moe.num_experts else dense

    def load_mlp(self, loader: ShardLoader, name: str, spec: DenseSpec | MoeSpec) -> Mlp:
        if isinstance(spec, DenseSpec):
            return DenseMlp(loader, name, spec)
        shared = None
        if spec.shared:
            mlp = DenseMlp(loader, f"{name}.shared_expert", spec.shared)
            shared = ScaledMlp(loader, f"{name}.shared_expert_gate", mlp)
        router = Router(loader, f"{name}.gate", spec)
        return Moe(loader.ops, router, load_experts(loader, f"{name}.experts", spec), shared)
