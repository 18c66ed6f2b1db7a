"""Reads config.json into a ModelSpec, and refuses whatever the decoder would run wrongly."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from specray.errors import ConfigError
from specray.models import hub
from specray.models.spec import ModelSpec


def _attention_bias(config: Any) -> dict[str, Any]:
    return {"qkv_bias": config.attention_bias, "output_bias": config.attention_bias}


# By architecture: its model_type, and how it differs from the plainest decoder.
FAMILIES: dict[str, tuple[str, Callable[[Any], dict[str, Any]]]] = {
    "LlamaForCausalLM": ("llama", lambda c: {**_attention_bias(c), "mlp_bias": c.mlp_bias}),
    "MistralForCausalLM": ("mistral", lambda c: {}),
    "Qwen2ForCausalLM": ("qwen2", lambda c: {"qkv_bias": True}),
    "Qwen3ForCausalLM": ("qwen3", lambda c: {**_attention_bias(c), "qk_norm": True}),
}

# `dynamic` and `longrope` change their table as the context grows, which a KV cache cannot follow.
_ROPE_TYPES = ("default", "linear", "llama3", "yarn")


def read_spec(name: str, folder: Path) -> ModelSpec:
    try:
        return _read_spec(name, folder)
    except Exception as error:  # transformers raises many kinds for a bad value
        raise ConfigError(f"cannot serve {name}: {error}") from None


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise ConfigError(f"cannot read {path}: {error}") from None
    if not isinstance(content, dict):
        raise ConfigError(f"{path} must hold a JSON object")
    return content


def _read_spec(name: str, folder: Path) -> ModelSpec:
    raw = read_json(folder / "config.json")
    traits = _find_family(raw)
    if quantization := raw.get("quantization_config"):
        method = quantization.get("quant_method")
        raise ConfigError(f"its quantization_config ({method}) is not supported")
    config: Any = AutoConfig.for_model(**raw)
    if config.hidden_act != "silu":
        raise ConfigError(f"hidden_act {config.hidden_act!r} is not supported, only 'silu'")
    if not getattr(config, "is_causal", True):
        raise ConfigError("is_causal false is not supported")
    if config.num_attention_heads % config.num_key_value_heads:
        raise ConfigError("num_attention_heads is no multiple of num_key_value_heads")

    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    frequencies, rope_scale = _read_rope(config, head_dim)
    return ModelSpec(
        name=name,
        revision=hub.revision_of(name, folder),
        num_embeddings=config.vocab_size,
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        intermediate_size=config.intermediate_size,
        num_heads=config.num_attention_heads,
        num_kv_heads=config.num_key_value_heads,
        head_dim=head_dim,
        windows=_read_windows(config),
        max_positions=_read_max_positions(config),
        eps=config.rms_norm_eps,
        rope_frequencies=tuple(frequencies.tolist()),
        rope_scale=rope_scale,
        tied_embeddings=config.tie_word_embeddings,
        **traits(config),
    )


def _find_family(raw: dict[str, Any]) -> Callable[[Any], dict[str, Any]]:
    named = raw.get("architectures")
    for architecture, (model_type, traits) in FAMILIES.items():
        if raw.get("model_type") == model_type and (not named or architecture in named):
            return traits
    raise ConfigError(
        f"the architecture {named or ''} of model_type {raw.get('model_type')!r} is not "
        f"supported, only {', '.join(FAMILIES)}"
    )


def _read_rope(config: Any, head_dim: int) -> tuple[torch.Tensor, float]:
    rope = config.rope_parameters
    if rope["rope_type"] not in _ROPE_TYPES:
        supported = ", ".join(_ROPE_TYPES)
        raise ConfigError(f"rope_type {rope['rope_type']!r} is not supported, only {supported}")
    if rope.get("partial_rotary_factor", 1) != 1:
        raise ConfigError(f"partial_rotary_factor {rope['partial_rotary_factor']} is not supported")
    if head_dim % 2:
        raise ConfigError(f"head_dim must be even, not {head_dim}")
    if rope["rope_type"] == "default":
        return 1.0 / rope["rope_theta"] ** (torch.arange(0, head_dim, 2).float() / head_dim), 1.0
    return ROPE_INIT_FUNCTIONS[rope["rope_type"]](config)


def _read_max_positions(config: Any) -> int:
    """Qwen's way to switch YaRN on leaves max_position_embeddings at its unscaled value."""
    rope = config.rope_parameters
    scaled = 0
    if rope["rope_type"] == "yarn":
        scaled = (rope.get("factor") or 1) * rope["original_max_position_embeddings"]
    return int(max(config.max_position_embeddings, scaled))


def _read_windows(config: Any) -> tuple[int, ...]:
    window = 0 if config.model_type == "llama" else config.sliding_window or 0
    by_type = {"full_attention": 0, "sliding_attention": window}
    types = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    if unknown := set(types) - set(by_type):
        raise ConfigError(f"layer_types {sorted(unknown)} are not supported")
    return tuple(by_type[layer_type] for layer_type in types)
