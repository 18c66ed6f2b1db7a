"""Mistral: Llama's layers, with a sliding window and no biases."""

from typing import Any

from specray.models.config_fields import read_dense, read_gqa
from specray.models.families.llama import Llama
from specray.models.specs.model import LayerSpec


class Mistral(Llama):
    architecture = "MistralForCausalLM"
    model_type = "mistral"
    wrappers = ("Mistral3ForConditionalGeneration",)

    def read_layers(self, config: Any) -> list[LayerSpec]:
        mlp = read_dense(config)
        return [LayerSpec(attention, mlp) for attention in read_gqa(config)]
