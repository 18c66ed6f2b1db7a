"""GLM-4.5: attention with partial rope, then routed and shared experts, and an MTP layer."""

from dataclasses import replace
from typing import Any

from specray.models.config_fields import read_dense, read_gqa
from specray.models.family import Family
from specray.models.layer import Layer, MtpLayer
from specray.models.mixers.gqa import Gqa
from specray.models.mlps import Mlp
from specray.models.mlps.dense import DenseMlp
from specray.models.mlps.experts import Moe, Router, load_experts
from specray.models.sharding import ShardLoader
from specray.models.specs.gqa import GqaSpec
from specray.models.specs.mlps import DenseSpec, MoeSpec
from specray.models.specs.model import LayerSpec, ModelSpec, Source


class Glm4Moe(Family):
    architecture = "Glm4MoeForCausalLM"
    model_type = "glm4_moe"

    def read_spec(self, source: Source, config: Any) -> ModelSpec:
        """The checkpoint numbers its MTP layers as if they continued the stack."""
        spec = super().read_spec(source, config)
        numbers = range(spec.num_layers, spec.num_layers + config.num_mtp_layers)
        return replace(
            spec,
            mtp_prefixes=tuple(f"model.layers.{number}." for number in numbers),
            mtp_layer=replace(spec.layers[-1], mlp=_read_mlp(config, spec.num_layers)),
        )

    def read_layers(self, config: Any) -> list[LayerSpec]:
        attentions = read_gqa(config, qkv_bias=config.attention_bias, partial_rope=True)
        return [
            LayerSpec(replace(attention, qk_norm=config.use_qk_norm), _read_mlp(config, index))
            for index, attention in enumerate(attentions)
        ]

    def load_layer(
        self, loader: ShardLoader, name: str, mixer: GqaSpec, mlp: DenseSpec | MoeSpec
    ) -> Layer:
        return Layer(
            loader.group,
            input_norm=loader.norm(f"{name}.input_layernorm"),
            mixer=_load_attention(loader, f"{name}.self_attn", mixer),
            mlp_norm=loader.norm(f"{name}.post_attention_layernorm"),
            mlp=_load_mlp(loader, f"{name}.mlp", mlp),
        )

    def load_mtp(
        self, loader: ShardLoader, name: str, mixer: GqaSpec, mlp: DenseSpec | MoeSpec
    ) -> MtpLayer:
        return MtpLayer(
            token_norm=loader.norm(f"{name}.enorm"),
            state_norm=loader.norm(f"{name}.hnorm"),
            projection=loader.replicated(f"{name}.eh_proj", 2 * loader.spec.hidden_size),
            layer=self.load_layer(loader, name, mixer, mlp),
            final_norm=loader.norm(f"{name}.shared_head.norm"),
            state_first=False,
            reads_normed=True,
        )


def _read_mlp(config: Any, index: int) -> DenseSpec | MoeSpec:
    dense = read_dense(config)
    if index < config.first_k_dense_replace:
        return dense
    shared_size = config.moe_intermediate_size * config.n_shared_experts
    return MoeSpec(
        num_experts=config.n_routed_experts,
        top_k=config.num_experts_per_tok,
        intermediate_size=config.moe_intermediate_size,
        renormalize=config.norm_topk_prob,
        scoring="sigmoid",
        shared=replace(dense, intermediate_size=shared_size) if shared_size else None,
        scale=config.routed_scaling_factor,
        num_groups=config.n_group,
        top_k_groups=config.topk_group,
    )


def _load_attention(loader: ShardLoader, name: str, spec: GqaSpec) -> Gqa:
    if not spec.qk_norm:
        return Gqa(loader, name, spec)
    q_norm, k_norm = (loader.norm(f"{name}.{x}_norm", spec.head_dim) for x in "qk")
    return Gqa(loader, name, spec, qk_norms=(q_norm, k_norm))


def _load_mlp(loader: ShardLoader, name: str, spec: DenseSpec | MoeSpec) -> Mlp:
    if isinstance(spec, DenseSpec):
        return DenseMlp(loader, name, spec)
    return Moe(
        loader.ops,
        Router(loader, f"{name}.gate", spec, correction=f"{name}.gate.e_score_correction_bias"),
        load_experts(loader, f"{name}.experts", spec),
        shared=DenseMlp(loader, f"{name}.shared_experts", spec.shared) if spec.shared else None,
    )
