"""Reads the fields that many families' configs share, and refuses values that would run wrongly.

`config` is one of transformers' config objects.
"""

from typing import Any

import torch

from specray.errors import ConfigError
from specray.models.specs.gqa import GqaSpec, RopeSpec
from specray.models.specs.mla import MlaSpec
from specray.models.specs.mlps import DenseSpec

# `dynamic` and `longrope` change their table as the context grows, which a KV cache cannot follow.
_ROPE_TYPES = ("default", "linear", "llama3", "yarn")


def read_gqa(
    config: Any,
    qkv_bias: bool = False,
    output_bias: bool = False,
    sliding: bool = True,  # whether the family heeds `sliding_window`
    partial_rope: bool = False,  # whether it heeds `partial_rotary_factor`
) -> list[GqaSpec]:
    """Each layer's attention."""
    _check_causal(config)
    num_heads, num_kv_heads = config.num_attention_heads, config.num_key_value_heads
    if num_heads % num_kv_heads:
        raise ConfigError("num_attention_heads is no multiple of num_key_value_heads")
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // num_heads
    rope = read_rope(config, head_dim, partial_rope)
    return [
        GqaSpec(num_heads, num_kv_heads, head_dim, rope, window, qkv_bias, output_bias)
        for window in _read_windows(config, sliding)
    ]


def read_mla(config: Any) -> MlaSpec:
    from transformers.modeling_rope_utils import yarn_apply_mscale  # workers must run without it

    _check_causal(config)
    head_dim = config.qk_nope_head_dim + config.qk_rope_head_dim
    return MlaSpec(
        num_heads=config.num_attention_heads,
        query_rank=config.q_lora_rank,
        latent_dim=config.kv_lora_rank,
        unrotated_dim=config.qk_nope_head_dim,
        value_dim=config.v_head_dim,
        rope=read_rope(config, config.qk_rope_head_dim),
        interleaved=bool(getattr(config, "rope_interleave", True)),
        scale=yarn_apply_mscale(config.rope_parameters, head_dim**-0.5),
        bias=config.attention_bias,
    )


def read_dense(config: Any, bias: bool = False) -> DenseSpec:
    if config.hidden_act != "silu":
        raise ConfigError(f"hidden_act {config.hidden_act!r} is not supported, only 'silu'")
    return DenseSpec(config.intermediate_size, bias)


def read_rope(config: Any, head_dim: int, partial_rope: bool = False) -> RopeSpec:
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS  # workers must run without it

    rope = config.rope_parameters
    if rope["rope_type"] not in _ROPE_TYPES:
        supported = ", ".join(_ROPE_TYPES)
        raise ConfigError(f"rope_type {rope['rope_type']!r} is not supported, only {supported}")
    factor = rope.get("partial_rotary_factor", 1)
    if factor != 1 and not partial_rope:
        raise ConfigError(f"partial_rotary_factor {factor} is not supported")
    dim = int(head_dim * factor)
    if head_dim % 2 or dim % 2:
        raise ConfigError(f"head_dim and its rotated part must be even, not {head_dim} and {dim}")
    if rope["rope_type"] == "default":
        frequencies, scale = (
            1.0 / rope["rope_theta"] ** (torch.arange(0, dim, 2).float() / dim),
            1.0,
        )
    else:
        frequencies, scale = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config)
    return RopeSpec(tuple(frequencies.tolist()), scale)


def read_max_positions(config: Any) -> int:
    """Qwen's way to switch YaRN on leaves max_position_embeddings at its unscaled value."""
    rope = config.rope_parameters
    scaled = 0
    if rope["rope_type"] == "yarn":
        scaled = (rope.get("factor") or 1) * rope["original_max_position_embeddings"]
    return int(max(config.max_position_embeddings, scaled))


def _check_causal(config: Any) -> None:
    if not getattr(config, "is_causal", True):
        raise ConfigError("is_causal false is not supported")


def _read_windows(config: Any, sliding: bool) -> list[int]:
    window = (getattr(config, "sliding_window", 0) or 0) if sliding else 0
    by_type = {"full_attention": 0, "sliding_attention": window}
    types = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    if unknown := set(types) - set(by_type):
        raise ConfigError(f"layer_types {sorted(unknown)} are not supported")
    return [by_type[layer_type] for layer_type in types]
