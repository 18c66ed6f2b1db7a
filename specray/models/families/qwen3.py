"""Qwen3: attention with an RMSNorm on each query and key head, and a gated MLP."""

from typing import Any

from specray.models.config_fields import read_dense, read_gqa
from specray.models.family import Family
from specray.models.layer import Layer
from specray.models.mixers.gqa import Gqa
from specray.models.mlps import Mlp
from specray.models.mlps.dense import DenseMlp
from specray.models.sharding import ShardLoader
from specray.models.specs.gqa import GqaSpec
from specray.models.specs.model import LayerSpec


class Qwen3(Family):
    architecture = "Qwen3ForCausalLM"
    model_type = "qwen3"

    def read_layers(self, config: Any) -> list[LayerSpec]:
        mlp, bias = read_dense(config), config.attention_bias
        attentions = read_gqa(config, qkv_bias=bias, output_bias=bias)
        return [LayerSpec(attention, mlp) for attention in attentions]

    def load_layer(self, loader: ShardLoader, name: str, mixer: GqaSpec, mlp: Any) -> Layer:
        input_norm, attention = loader.norm(f"{name}.input_layernorm"), f"{name}.self_attn"
        q_norm, k_norm = (loader.norm(f"{attention}.{x}_norm", mixer.head_dim) for x in "qk")
        return Layer(
            loader.group,
            input_norm,
            mixer=Gqa(loader, attention, mixer, qk_norms=(q_norm, k_norm)),
            mlp_norm=loader.norm(f"{name}.post_attention_layernorm"),
            mlp=self.load_mlp(loader, f"{name}.mlp", mlp),
        )

    def load_mlp(self, loader: ShardLoader, name: str, spec: Any) -> Mlp:
        return DenseMlp(loader, name, spec)
