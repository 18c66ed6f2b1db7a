"""Qwen3: attention with an RMSNorm on each query and key head, and a gated MLP."""

from dataclasses import replace
from typing import Any

from specray.models.config_fields import read_dense, read_gqa
from specray.models.family import Family
from specray.models.layer import Layer
from specray.models.mixers import Mixer
from specray.models.mixers.gqa import Gqa
from specray.models.mlps import Mlp
from specray.models.mlps.dense import DenseMlp
from specray.models.sharding import ShardLoader
from specray.models.specs.gqa import GqaSpec
from specray.models.specs.mlps import DenseSpec, MoeSpec
from specray.models.specs.model import LayerSpec


class Qwen3(Family):
    architecture = "Qwen3ForCausalLM"
    model_type = "qwen3"

    def read_layers(self, config: Any) -> list[LayerSpec]:
        bias = config.attention_bias
        attentions = read_gqa(config, qkv_bias=bias, output_bias=bias)
        return [
            LayerSpec(replace(attention, qk_norm=True), self.read_mlp(config, index))
            for index, attention in enumerate(attentions)
        ]

    def read_mlp(self, config: Any, index: int) -> DenseSpec | MoeSpec:
        return read_dense(config)

    def load_layer(self, loader: ShardLoader, name: str, mixer: Any, mlp: Any) -> Layer:
        return Layer.load(
            loader,
            name,
            self.load_mixer(loader, name, mixer),
            self.load_mlp(loader, f"{name}.mlp", mlp),
        )

    def load_mixer(self, loader: ShardLoader, name: str, spec: GqaSpec) -> Mixer:
        """`name` is the layer's."""
        return Gqa(loader, f"{name}.self_attn", spec)

    def load_mlp(self, loader: ShardLoader, name: str, spec: Any) -> Mlp:
        return DenseMlp(loader, name, spec)
