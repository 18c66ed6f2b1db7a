"""Ministral 3 and Devstral 2: a Mistral whose queries grow with their position, as Llama 4's do."""

from dataclasses import replace
from typing import Any

from specray.models.families.mistral import Mistral
from specray.models.layer import Layer
from specray.models.mixers.scaled_gqa import ScaledGqa
from specray.models.mlps.dense import DenseMlp
from specray.models.sharding import ShardLoader
from specray.models.specs.gqa import GqaSpec
from specray.models.specs.mlps import DenseSpec
from specray.models.specs.model import LayerSpec
from specray.models.specs.scaled_gqa import ScaledGqaSpec


class Ministral3(Mistral):
    architecture = "Ministral3ForCausalLM"
    model_type = "ministral3"

    def read_layers(self, config: Any) -> list[LayerSpec]:
        layers, rope = super().read_layers(config), config.rope_parameters
        if not (beta := rope.get("llama_4_scaling_beta")):
            return layers
        period = rope["original_max_position_embeddings"]
        return [
            replace(layer, mixer=ScaledGqaSpec(**vars(layer.mixer), beta=beta, period=period))
            for layer in layers
        ]

    def load_layer(self, loader: ShardLoader, name: str, mixer: GqaSpec, mlp: DenseSpec) -> Layer:
        if not isinstance(mixer, ScaledGqaSpec):
            return super().load_layer(loader, name, mixer, mlp)
        return Layer.load(
            loader,
            name,
            ScaledGqa(loader, f"{name}.self_attn", mixer),
            DenseMlp(loader, f"{name}.mlp", mlp),
        )
