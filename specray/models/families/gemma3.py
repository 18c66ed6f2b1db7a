"""Gemma 3: norms before and after attention and the MLP, and a rope for each type of layer."""

from dataclasses import replace
from typing import Any

import torch

from specray.errors import ConfigError
from specray.models.config_checks import require
from specray.models.family import Family
from specray.models.gemma_decoder import GemmaDecoder
from specray.models.gemma_layer import GemmaLayer
from specray.models.mixers import Mixer
from specray.models.mixers.gqa import Gqa
from specray.models.mlps.dense import DenseMlp
from specray.models.sharding import ShardLoader
from specray.models.specs.gemma import GemmaSpec
from specray.models.specs.gqa import GqaSpec, RopeSpec
from specray.models.specs.mlps import DenseSpec
from specray.models.specs.model import LayerSpec, Source

_ROPE_TYPES = ("default", "linear", "llama3", "proportional", "yarn")


class Gemma3(Family):
    architecture = "Gemma3ForCausalLM"
    model_type = "gemma3_text"
    wrappers = ("Gemma3ForConditionalGeneration",)
    norm_offset = 1.0

    def read_spec(self, source: Source, config: Any) -> GemmaSpec:
        spec = replace(super().read_spec(source, config), norm_offset=self.norm_offset)
        return GemmaSpec(**vars(spec), logit_cap=config.final_logit_softcapping or 0.0)

    def read_max_positions(self, config: Any) -> int:
        return int(config.max_position_embeddings)

    def read_layers(self, config: Any) -> list[LayerSpec]:
        mlp, scale = read_mlp(config), config.query_pre_attn_scalar**-0.5
        return [LayerSpec(replace(each, scale=scale), mlp) for each in read_attentions(config)]

    def load_model(self, loader: ShardLoader) -> GemmaDecoder:
        layers = [
            self.load_layer(loader, f"model.layers.{index}", layer.mixer, layer.mlp)
            for index, layer in enumerate(loader.spec.layers)
        ]
        return GemmaDecoder(loader, layers)

    def load_layer(self, loader: ShardLoader, name: str, mixer: Any, mlp: Any) -> GemmaLayer:
        attention = self.load_attention(loader, f"{name}.self_attn", mixer)
        return self.load_around(loader, name, attention, mlp)

    def load_attention(self, loader: ShardLoader, name: str, spec: GqaSpec) -> Mixer:
        return Gqa(loader, name, spec)

    def load_around(self, loader: ShardLoader, name: str, attention: Mixer, mlp: Any) -> GemmaLayer:
        """The rest of the layer."""
        return GemmaLayer(
            loader.group,
            input_norm=loader.norm(f"{name}.input_layernorm"),
            mixer=attention,
            post_mixer_norm=loader.norm(f"{name}.post_attention_layernorm"),
            mlp_norm=loader.norm(f"{name}.pre_feedforward_layernorm"),
            mlp=DenseMlp(loader, f"{name}.mlp", mlp),
            post_mlp_norm=loader.norm(f"{name}.post_feedforward_layernorm"),
        )


def read_mlp(config: Any) -> DenseSpec:
    if (name := config.hidden_activation) != "gelu_pytorch_tanh":
        raise ConfigError(f"hidden_activation {name!r} is not supported, only 'gelu_pytorch_tanh'")
    return DenseSpec(config.intermediate_size, activation="gelu_tanh")


def read_attentions(config: Any) -> list[GqaSpec]:
    """Each layer's attention."""
    if (which := config.use_bidirectional_attention) and which != "vision":
        raise ConfigError(f"use_bidirectional_attention {which!r} is not supported")
    require(config, is_causal=True, attn_logit_softcapping=None)
    by_type = {each: _read_attention(config, each) for each in sorted(set(config.layer_types))}
    return [by_type[layer_type] for layer_type in config.layer_types]


def _read_attention(config: Any, layer_type: str) -> GqaSpec:
    if layer_type not in ("full_attention", "sliding_attention"):
        raise ConfigError(f"layer_types {layer_type!r} is not supported")
    window = 0
    if layer_type == "sliding_attention" and (window := config.sliding_window or 0) <= 0:
        raise ConfigError(f"sliding_window must be positive, not {config.sliding_window}")
    own, bias = config.per_layer_config[layer_type], config.attention_bias
    num_heads, num_kv_heads = config.num_attention_heads, own.num_key_value_heads
    if num_heads % num_kv_heads:
        raise ConfigError(f"{num_heads} attention heads cannot share {num_kv_heads} KV heads")
    rope = _read_rope(own, layer_type)
    return GqaSpec(num_heads, num_kv_heads, own.head_dim, rope, window, bias, bias, qk_norm=True)


def _read_rope(config: Any, layer_type: str) -> RopeSpec:
    """It spans the whole head. A `proportional` one ends in frequencies of 0."""
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS  # workers must run without it

    rope, dim = config.rope_parameters[layer_type], config.head_dim
    if (kind := rope["rope_type"]) not in _ROPE_TYPES:
        raise ConfigError(f"rope_type {kind!r} is not supported, only {', '.join(_ROPE_TYPES)}")
    if kind == "default":
        frequencies, scale = 1.0 / rope["rope_theta"] ** (torch.arange(0, dim, 2) / dim), 1.0
    else:
        frequencies, scale = ROPE_INIT_FUNCTIONS[kind](config, layer_type=layer_type)
    if 2 * len(frequencies) != dim:
        raise ConfigError(f"a rope of {len(frequencies)} pairs does not fit a head_dim of {dim}")
    return RopeSpec(tuple(frequencies.tolist()), scale)
