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
from specray.models.schemes import read_scheme
from specray.models.spec import Mixture, ModelSpec


def _attention_bias(config: Any) -> dict[str, Any]:
    return {"qkv_bias": config.attention_bias, "output_bias": config.attention_bias}


def _qwen3_moe(config: Any) -> dict[str, Any]:
    dense = [
        layer
        for layer in range(config.num_hidden_layers)
        if layer in (config.mlp_only_layers or ()) or (layer + 1) % config.decoder_sparse_step
    ]
    mixture = Mixture(config.num_experts, *_expert_settings(config), tuple(dense))
    return {**_attention_bias(config), "qk_norm": True, "mixture": mixture}


def _glm4_moe(config: Any) -> dict[str, Any]:
    mixture = Mixture(
        config.n_routed_experts,
        *_expert_settings(config),
        dense_layers=tuple(range(config.first_k_dense_replace)),
        shared_size=config.moe_intermediate_size * config.n_shared_experts,
        biased_sigmoid=True,
        scale=config.routed_scaling_factor,
        num_teams=config.n_group,
        num_active_teams=config.topk_group,
    )
    numbers = range(config.num_hidden_layers, config.num_hidden_layers + config.num_mtp_layers)
    return {
        "qkv_bias": config.attention_bias,
        "qk_norm": config.use_qk_norm,
        "mixture": mixture,
        "mtp_layout": "glm4_moe",
        "mtp_prefixes": tuple(f"model.layers.{number}." for number in numbers),
    }


def _expert_settings(config: Any) -> tuple[int, int, bool]:
    return config.num_experts_per_tok, config.moe_intermediate_size, config.norm_topk_prob


def _mimo(config: Any) -> dict[str, Any]:
    numbers = range(getattr(config, "num_nextn_predict_layers", 0))
    prefixes = tuple(f"model.mtp_layers.{number}." for number in numbers)
    return {"qkv_bias": True, "mtp_layout": "mimo", "mtp_prefixes": prefixes}


# By architecture: its model_type, and how it differs from the plainest decoder.
FAMILIES: dict[str, tuple[str, Callable[[Any], dict[str, Any]]]] = {
    "LlamaForCausalLM": ("llama", lambda c: {**_attention_bias(c), "mlp_bias": c.mlp_bias}),
    "MistralForCausalLM": ("mistral", lambda c: {}),
    "Qwen2ForCausalLM": ("qwen2", lambda c: {"qkv_bias": True}),
    "Qwen3ForCausalLM": ("qwen3", lambda c: {**_attention_bias(c), "qk_norm": True}),
    "Qwen3MoeForCausalLM": ("qwen3_moe", _qwen3_moe),
    "Glm4MoeForCausalLM": ("glm4_moe", _glm4_moe),
    "MiMoForCausalLM": ("mimo", _mimo),
}
_CONFIG_TYPES = {"mimo": "qwen2"}  # its own config is code in its folder, and extends this one
_PARTLY_ROTATED = ("glm4_moe",)  # transformers ignores partial_rotary_factor for the others

# `dynamic` and `longrope` change their table as the context grows, which a KV cache cannot follow.
_ROPE_TYPES = ("default", "linear", "llama3", "yarn")


def read_spec(name: str, folder: Path) -> ModelSpec:
    try:
        return parse_spec(name, hub.revision_of(name, folder), read_json(folder / "config.json"))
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


def parse_spec(name: str, revision: str | None, raw: dict[str, Any]) -> ModelSpec:
    traits, quantization = _find_family(raw), raw.get("quantization_config")
    model_type = _CONFIG_TYPES.get(raw["model_type"], raw["model_type"])
    config: Any = AutoConfig.for_model(**raw | {"model_type": model_type})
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
        revision=revision,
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
        scheme=read_scheme(quantization) if quantization else None,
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
    share = rope.get("partial_rotary_factor", 1)
    if share != 1 and config.model_type not in _PARTLY_ROTATED:
        raise ConfigError(f"partial_rotary_factor {share} is not supported")
    dim = int(head_dim * share)
    if head_dim % 2 or dim % 2:
        raise ConfigError(f"head_dim and its rotated part must be even, not {head_dim} and {dim}")
    if rope["rope_type"] == "default":
        return 1.0 / rope["rope_theta"] ** (torch.arange(0, dim, 2).float() / dim), 1.0
    return ROPE_INIT_FUNCTIONS[rope["rope_type"]](config)


def _read_max_positions(config: Any) -> int:
    """Qwen's way to switch YaRN on leaves max_position_embeddings at its unscaled value."""
    rope = config.rope_parameters
    scaled = 0
    if rope["rope_type"] == "yarn":
        scaled = (rope.get("factor") or 1) * rope["original_max_position_embeddings"]
    return int(max(config.max_position_embeddings, scaled))


def _read_windows(config: Any) -> tuple[int, ...]:
    window = 0 if config.model_type == "llama" else getattr(config, "sliding_window", 0) or 0
    by_type = {"full_attention": 0, "sliding_attention": window}
    types = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    if unknown := set(types) - set(by_type):
        raise ConfigError(f"layer_types {sorted(unknown)} are not supported")
    return tuple(by_type[layer_type] for layer_type in types)
