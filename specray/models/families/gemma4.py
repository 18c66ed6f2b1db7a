"""Gemma 4: Gemma 3's layer, with wider heads where there is no window, and a scalar on its output.

By size, it adds embeddings for each layer and layers that share KV (E2B, E4B), takes its keys for
values (12B, 26B-A4B, 31B), or has experts beside the dense MLP (26B-A4B).
"""

from dataclasses import replace
from typing import Any, cast

from specray.errors import ConfigError
from specray.models.families.gemma3 import Gemma3, read_attentions, read_mlp
from specray.models.family import Family
from specray.models.gemma_layer import EmbeddingBranch, ExpertsBranch, GemmaLayer
from specray.models.mixers import Mixer
from specray.models.mixers.shared_kv import SharedKvGqa
from specray.models.sharding import Shard, ShardLoader
from specray.models.specs.gemma import GemmaSpec
from specray.models.specs.gqa import GqaSpec, SharedKvSpec
from specray.models.specs.mlps import DenseSpec, MoeSpec
from specray.models.specs.model import LayerSpec, Source


class Gemma4(Gemma3):
    architecture = "Gemma4ForCausalLM"
    model_type = "gemma4_text"
    wrappers = ("Gemma4ForConditionalGeneration",)
    norm_offset = 0.0

    def read_spec(self, source: Source, config: Any) -> GemmaSpec:
        spec = super().read_spec(source, config)
        if not (size := getattr(config, "hidden_size_per_layer_input", 0)):
            return spec
        if (count := config.vocab_size_per_layer_input) < config.vocab_size:
            raise ConfigError(f"vocab_size_per_layer_input {count} is less than vocab_size")
        return replace(spec, per_layer_size=size, num_per_layer_embeddings=count)

    def read_layers(self, config: Any) -> list[LayerSpec]:
        if (count := config.num_kv_shared_layers) not in range(config.num_hidden_layers):
            raise ConfigError(f"num_kv_shared_layers {count} must leave some layers their own KV")
        layers = []
        for attention, mode in zip(read_attentions(config), config.kv_sharing_modes, strict=True):
            k_eq_v = config.attention_k_eq_v and not attention.window
            attention = replace(attention, scale=1.0, value_norm=True, keys_as_values=k_eq_v)
            mlp = read_mlp(config)
            if mode == "reuse":
                attention = SharedKvSpec(**vars(attention))
                width = mlp.intermediate_size * (2 if config.use_double_wide_mlp else 1)
                mlp = replace(mlp, intermediate_size=width)
            layers.append(LayerSpec(attention, _add_experts(config, mlp)))
        return layers

    def load_attention(self, loader: ShardLoader, name: str, spec: GqaSpec) -> Mixer:
        if not isinstance(spec, SharedKvSpec):
            return super().load_attention(loader, name, spec)
        _discard_kv_weights(loader, name, spec)
        return SharedKvGqa(loader, name, spec, loader.cos_sin(spec.rope, spec.head_dim))

    def load_around(self, loader: ShardLoader, name: str, attention: Mixer, mlp: Any) -> GemmaLayer:
        experts = ExpertsBranch(loader, name, mlp) if isinstance(mlp, MoeSpec) else None
        layer = super().load_around(loader, name, attention, mlp.shared if experts else mlp)
        scalar = loader.vector(f"{name}.layer_scalar", Shard.whole(1))
        layer = replace(layer, experts=experts, scalar=scalar)
        if size := cast(GemmaSpec, loader.spec).per_layer_size:
            return replace(layer, embedding_branch=EmbeddingBranch(loader, name, size, scalar))
        return replace(layer, post_mlp_norm=layer.post_mlp_norm.scaled(scalar))


class Gemma4Unified(Gemma4):
    """The 12B. Its config has no keys for experts or for per-layer embeddings."""

    architecture = "Gemma4UnifiedForCausalLM"
    model_type = "gemma4_unified_text"
    wrappers = ("Gemma4UnifiedForConditionalGeneration",)


def _add_experts(config: Any, dense: DenseSpec) -> DenseSpec | MoeSpec:
    if not getattr(config, "enable_moe_block", False):
        return dense
    sizes = config.num_experts, config.top_k_experts, config.moe_intermediate_size
    if not all(sizes):
        raise ConfigError(
            f"enable_moe_block needs num_experts, top_k_experts and moe_intermediate_size: {sizes}"
        )
    return MoeSpec(*sizes, renormalize=True, activation=dense.activation, shared=dense)


def _discard_kv_weights(loader: ShardLoader, name: str, spec: SharedKvSpec) -> None:
    """Google's files keep them for layers that share KV. Reading a tensor accounts for it."""
    weights, rows = loader.weights, Shard.whole(spec.num_kv_heads * spec.head_dim)
    for module in (f"{name}.k_proj", f"{name}.v_proj"):
        if f"{module}.weight" in weights or weights.is_quantized(module):
            loader.read(module, rows, loader.hidden, quantize=False)
    if f"{name}.k_norm.weight" in weights:
        loader.norm(f"{name}.k_norm", spec.head_dim)


FAMILIES: tuple[Family, ...] = (Gemma4(), Gemma4Unified())
