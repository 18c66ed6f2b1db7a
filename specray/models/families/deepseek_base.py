"""All of DeepSeek-V3 but its attention, which GLM-4.5 and later models have taken over.

The first layers have dense MLPs, and the others routed and shared experts. An MTP layer follows.
"""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from specray.errors import ConfigError
from specray.models.config_checks import require
from specray.models.config_fields import read_dense
from specray.models.family import Family
from specray.models.layer import Layer, MtpLayer
from specray.models.mixers import Mixer
from specray.models.mlps import Mlp
from specray.models.mlps.dense import DenseMlp
from specray.models.mlps.experts import Moe, Router, load_experts
from specray.models.sharding import ShardLoader
from specray.models.specs.mlps import DenseSpec, MoeSpec
from specray.models.specs.model import LayerSpec, MixerSpec, ModelSpec, Source

# The publishers' code heeds these, and transformers assumes these values.
_FIXED_SETTINGS = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}


class DeepseekBase(Family):
    def read_spec(self, source: Source, config: Any) -> ModelSpec:
        """The checkpoint numbers its MTP layers as if they continued the stack.

        Their attention is like the first layer's, which depends on no other layer.
        """
        spec = super().read_spec(source, config)
        first, count = spec.num_layers, getattr(config, "num_nextn_predict_layers", 0) or 0
        return replace(
            spec,
            mtp_prefixes=tuple(f"model.layers.{first + index}." for index in range(count)),
            mtp_layer=LayerSpec(spec.layers[0].mixer, _read_mlp(config, first)),
        )

    def read_layers(self, config: Any) -> list[LayerSpec]:
        mixers = self.read_mixers(config)
        return [LayerSpec(mixer, _read_mlp(config, index)) for index, mixer in enumerate(mixers)]

    @abstractmethod
    def read_mixers(self, config: Any) -> Sequence[MixerSpec]:
        """Each layer's attention."""

    def load_mtp(self, loader: ShardLoader, name: str, mixer: Any, mlp: Any) -> MtpLayer:
        return MtpLayer(
            token_norm=loader.norm(f"{name}.enorm"),
            state_norm=loader.norm(f"{name}.hnorm"),
            projection=loader.replicated(f"{name}.eh_proj", 2 * loader.spec.hidden_size),
            layer=self.load_layer(loader, name, mixer, mlp),
            final_norm=loader.norm(f"{name}.shared_head.norm"),
            state_first=False,
            reads_normed=True,
        )


def compose_layer(loader: ShardLoader, name: str, mixer: Mixer, mlp: DenseSpec | MoeSpec) -> Layer:
    """Loads the rest of the layer around its attention."""
    return Layer.load(loader, name, mixer, _load_mlp(loader, f"{name}.mlp", mlp))


def _read_mlp(config: Any, index: int) -> DenseSpec | MoeSpec:
    dense = read_dense(config)
    types = getattr(config, "mlp_layer_types", None) or ["dense"] * config.first_k_dense_replace
    if index < len(types) and types[index] != "sparse":
        return dense
    _check_routing(config)
    shared_size = config.moe_intermediate_size * config.n_shared_experts
    return MoeSpec(
        num_experts=config.n_routed_experts,
        top_k=config.num_experts_per_tok,
        intermediate_size=config.moe_intermediate_size,
        renormalize=bool(config.norm_topk_prob),
        scoring="sigmoid",
        shared=replace(dense, intermediate_size=shared_size) if shared_size else None,
        scale=config.routed_scaling_factor,
        num_groups=config.n_group,
        top_k_groups=config.topk_group,
    )


def _check_routing(config: Any) -> None:
    if config.model_type != "glm4_moe":  # which has no code of its own
        require(config, **_FIXED_SETTINGS)
    num_experts, top_k = config.n_routed_experts, config.num_experts_per_tok
    num_groups, num_chosen = config.n_group, config.topk_group
    if not num_groups or num_experts % num_groups or num_experts < 2 * num_groups:
        raise ConfigError(
            f"n_group {num_groups} must split the {num_experts} experts into equal groups "
            "of at least two"
        )
    if not top_k <= (num_chosen or 0) * num_experts // num_groups <= num_experts:
        raise ConfigError(
            f"topk_group {num_chosen} must be at most n_group, and those groups must hold "
            f"the {top_k} experts of a token"
        )


def _load_mlp(loader: ShardLoader, name: str, spec: DenseSpec | MoeSpec) -> Mlp:
    if isinstance(spec, DenseSpec):
        return DenseMlp(loader, name, spec)
    return Moe(
        loader.ops,
        Router(loader, f"{name}.gate", spec, correction=f"{name}.gate.e_score_correction_bias"),
        load_experts(loader, f"{name}.experts", spec),
        shared=DenseMlp(loader, f"{name}.shared_experts", spec.shared) if spec.shared else None,
    )
