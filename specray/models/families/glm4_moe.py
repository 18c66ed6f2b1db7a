"""GLM-4.5: grouped-query attention with partial rope, and DeepSeek-V3's experts and MTP layer."""

from dataclasses import replace
from typing import Any

from specray.models.config_fields import read_gqa
from specray.models.families.deepseek_base import DeepseekBase, compose_layer
from specray.models.layer import Layer
from specray.models.mixers.gqa import Gqa
from specray.models.sharding import ShardLoader
from specray.models.specs.gqa import GqaSpec
from specray.models.specs.mlps import DenseSpec, MoeSpec


class Glm4Moe(DeepseekBase):
    architecture = "Glm4MoeForCausalLM"
    model_type = "glm4_moe"

    def read_mixers(self, config: Any) -> list[GqaSpec]:
        attentions = read_gqa(config, qkv_bias=config.attention_bias, partial_rope=True)
        return [replace(attention, qk_norm=config.use_qk_norm) for attention in attentions]

    def load_layer(
        self, loader: ShardLoader, name: str, mixer: GqaSpec, mlp: DenseSpec | MoeSpec
    ) -> Layer:
        return compose_layer(loader, name, Gqa(loader, f"{name}.self_attn", mixer), mlp)
