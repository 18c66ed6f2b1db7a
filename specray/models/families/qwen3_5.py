"""Qwen3.5, 3.6 and 3.8: Qwen3-Next's layers, either all dense or all with experts."""

from typing import Any

from specray.models.config_fields import read_dense
from specray.models.families.qwen3_next import Qwen3Next
from specray.models.specs.mlps import DenseSpec, MoeSpec


class Qwen35(Qwen3Next):
    architecture = "Qwen3_5ForCausalLM"
    model_type = "qwen3_5_text"
    wrappers = ("Qwen3_5ForConditionalGeneration",)
    grouped_rows = False
    default_num_mtp_layers = 0

    def read_mlp(self, config: Any, index: int) -> DenseSpec | MoeSpec:
        return read_dense(config)


class Qwen35Moe(Qwen35):
    architecture = "Qwen3_5MoeForCausalLM"
    model_type = "qwen3_5_moe_text"
    wrappers = ("Qwen3_5MoeForConditionalGeneration",)

    def read_mlp(self, config: Any, index: int) -> MoeSpec:
        return MoeSpec(
            num_experts=config.num_experts,
            top_k=config.num_experts_per_tok,
            intermediate_size=config.moe_intermediate_size,
            renormalize=True,
            shared=DenseSpec(config.shared_expert_intermediate_size),
        )


FAMILIES = (Qwen35(), Qwen35Moe())
