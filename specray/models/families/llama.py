"""Llama: grouped-query attention and a gated MLP, each after an RMSNorm."""

from typing import Any

from specray.models.config_fields import read_dense, read_gqa
from specray.models.family import Family
from specray.models.layer import Layer
from specray.models.mixers.gqa import Gqa
from specray.models.mlps.dense import DenseMlp
from specray.models.sharding import ShardLoader
from specray.models.specs.gqa import GqaSpec
from specray.models.specs.mlps import DenseSpec
from specray.models.specs.model import LayerSpec


class Llama(Family):
    architecture = "LlamaForCausalLM"
    model_type = "llama"

    def read_layers(self, config: Any) -> list[LayerSpec]:
        mlp, bias = read_dense(config, config.mlp_bias), config.attention_bias
        attentions = read_gqa(config, qkv_bias=bias, output_bias=bias, sliding=False)
        return [LayerSpec(attention, mlp) for attention in attentions]

    def load_layer(self, loader: ShardLoader, name: str, mixer: GqaSpec, mlp: DenseSpec) -> Layer:
        return Layer.load(
            loader,
            name,
            Gqa(loader, f"{name}.self_attn", mixer),
            DenseMlp(loader, f"{name}.mlp", mlp),
        )
