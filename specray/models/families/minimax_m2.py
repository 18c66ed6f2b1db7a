"""MiniMax-M2: attention with partial rope and norms across its heads, and sigmoid routing."""

from typing import Any

from specray.errors import ConfigError
from specray.models.config_checks import require
from specray.models.config_fields import read_gqa
from specray.models.family import Family
from specray.models.layer import Layer
from specray.models.mixers.normed_gqa import NormedGqa
from specray.models.mlps.experts import Moe, Router, load_experts
from specray.models.sharding import ShardLoader
from specray.models.specs.gqa import GqaSpec
from specray.models.specs.mlps import MoeSpec
from specray.models.specs.model import LayerSpec


class MiniMaxM2(Family):
    architecture = "MiniMaxM2ForCausalLM"
    model_type = "minimax_m2"

    def read_layers(self, config: Any) -> list[LayerSpec]:
        require(
            config,
            hidden_act="silu",
            sliding_window=None,
            use_qk_norm=True,
            qk_norm_type="per_layer",
            scoring_func="sigmoid",
            use_routing_bias=True,
            shared_intermediate_size=0,
        )
        if set(getattr(config, "attn_type_list", ())) - {1}:
            raise ConfigError("attn_type_list may name only full attention, which is 1")
        moe = MoeSpec(
            num_experts=config.num_local_experts,
            top_k=config.num_experts_per_tok,
            intermediate_size=config.intermediate_size,
            renormalize=True,
            scoring="sigmoid",
        )
        return [LayerSpec(attention, moe) for attention in read_gqa(config, partial_rope=True)]

    def load_layer(self, loader: ShardLoader, name: str, mixer: GqaSpec, mlp: MoeSpec) -> Layer:
        moe = f"{name}.block_sparse_moe"
        return Layer.load(
            loader,
            name,
            NormedGqa(loader, f"{name}.self_attn", mixer),
            Moe(
                loader.ops,
                Router(loader, f"{moe}.gate", mlp, correction=f"{moe}.e_score_correction_bias"),
                load_experts(loader, f"{moe}.experts", mlp, parts=("w1", "w3", "w2")),
            ),
        )
