"""DeepSeek-V3 and R1: latent attention, experts and an MTP layer. Others use the same design."""

from typing import Any

from specray.models.config_fields import read_mla
from specray.models.families.deepseek_base import DeepseekBase, compose_layer
from specray.models.layer import Layer
from specray.models.mixers.mla import Mla
from specray.models.sharding import ShardLoader
from specray.models.specs.mla import MlaSpec
from specray.models.specs.mlps import DenseSpec, MoeSpec


class DeepseekV3(DeepseekBase):
    architecture = "DeepseekV3ForCausalLM"
    model_type = "deepseek_v3"
    # As Moonshot publishes Kimi K2.5, and as transformers saves it.
    wrappers = ("KimiK25ForConditionalGeneration", "Kimi_K25ForConditionalGeneration")

    def read_config(self, raw: dict[str, Any]) -> Any:
        """A `head_dim` means nothing here, but transformers would take it for the rope's size."""
        return super().read_config({key: x for key, x in raw.items() if key != "head_dim"})

    def read_mixers(self, config: Any) -> list[MlaSpec]:
        return [read_mla(config)] * config.num_hidden_layers

    def load_layer(
        self, loader: ShardLoader, name: str, mixer: MlaSpec, mlp: DenseSpec | MoeSpec
    ) -> Layer:
        return compose_layer(loader, name, Mla(loader, f"{name}.self_attn", mixer), mlp)


class KimiK2(DeepseekV3):
    model_type = "kimi_k2"

    def read_config(self, raw: dict[str, Any]) -> Any:
        """Its own config class is code in its folder, which is never run. That is DeepSeek's."""
        return super().read_config(raw | {"model_type": DeepseekV3.model_type})


class Glm4MoeLite(DeepseekV3):
    """GLM-4.7-Flash."""

    architecture = "Glm4MoeLiteForCausalLM"
    model_type = "glm4_moe_lite"


FAMILIES = DeepseekV3(), KimiK2(), Glm4MoeLite()
