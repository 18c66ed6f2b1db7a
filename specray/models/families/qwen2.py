"""Qwen2: Llama's layers, with biases on queries, keys and values. Some may have a window."""

from typing import Any

from specray.models.config_fields import read_dense, read_gqa
from specray.models.families.llama import Llama
from specray.models.specs.model import LayerSpec


class Qwen2(Llama):
    architecture = "Qwen2ForCausalLM"
    model_type = "qwen2"

    def read_layers(self, config: Any) -> list[LayerSpec]:
        mlp = read_dense(config)
        return [LayerSpec(attention, mlp) for attention in read_gqa(config, qkv_bias=True)]
