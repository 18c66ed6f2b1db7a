"""DeepSeek-V3.2 and GLM-5: a DeepSeek-V3 whose attention sees only what an indexer selects."""

from dataclasses import replace
from typing import Any

from specray.errors import ConfigError
from specray.models.base import Model
from specray.models.config_fields import read_mla
from specray.models.decoder import Decoder
from specray.models.families.deepseek_base import compose_layer
from specray.models.families.deepseek_v3 import DeepseekV3
from specray.models.layer import Layer
from specray.models.mixers.mla import Mla, Selection
from specray.models.sharding import ShardLoader
from specray.models.specs.mla import IndexerSpec, MlaSpec


class DeepseekV32(DeepseekV3):
    architecture = "DeepseekV32ForCausalLM"
    model_type = "deepseek_v32"

    def read_mixers(self, config: Any) -> list[MlaSpec]:
        mixer = replace(read_mla(config), indexer=_read_indexer(config, interleaved=False))
        return [mixer] * config.num_hidden_layers


class GlmMoeDsa(DeepseekV3):
    """A layer may have no indexer, and then attends to the entries that the last one selected."""

    architecture = "GlmMoeDsaForCausalLM"
    model_type = "glm_moe_dsa"

    def read_mixers(self, config: Any) -> list[MlaSpec]:
        shared, types = read_mla(config), config.indexer_types
        full = replace(shared, indexer=_read_indexer(config, interleaved=True))
        by_type = {"full": full, "shared": shared}
        if unknown := set(types) - set(by_type):
            raise ConfigError(f"indexer_types {sorted(unknown)} are not supported")
        if len(types) < config.num_hidden_layers or types[0] != "full":
            raise ConfigError("indexer_types must have an entry for each layer, the first 'full'")
        return [by_type[each] for each in types[: config.num_hidden_layers]]

    def load_model(self, loader: ShardLoader) -> Model:
        selection = Selection()

        def load_layer(name: str, mixer: Any, mlp: Any) -> Layer:
            attention = Mla(loader, f"{name}.self_attn", mixer, selection)
            return compose_layer(loader, name, attention, mlp)

        embedding, lm_head = loader.embedding_and_lm_head()
        layers = [
            load_layer(f"model.layers.{index}", layer.mixer, layer.mlp)
            for index, layer in enumerate(loader.spec.layers)
        ]
        return Decoder(loader, embedding, layers, loader.norm("model.norm"), lm_head)


def _read_indexer(config: Any, interleaved: bool) -> IndexerSpec:
    """`interleaved` holds unless the config says otherwise."""
    if config.index_head_dim < config.qk_rope_head_dim:
        raise ConfigError(f"index_head_dim {config.index_head_dim} is less than qk_rope_head_dim")
    return IndexerSpec(
        num_heads=config.index_n_heads,
        head_dim=config.index_head_dim,
        top_k=config.index_topk,
        interleaved=getattr(config, "indexer_rope_interleave", interleaved),
    )


FAMILIES = DeepseekV32(), GlmMoeDsa()
