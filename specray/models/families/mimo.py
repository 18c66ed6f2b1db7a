"""MiMo-7B: a Qwen2 with an MTP layer."""

from dataclasses import replace
from typing import Any

from specray.models.families.qwen2 import Qwen2
from specray.models.layer import MtpLayer
from specray.models.sharding import ShardLoader
from specray.models.specs.gqa import GqaSpec
from specray.models.specs.mlps import DenseSpec
from specray.models.specs.model import ModelSpec, Source


class Mimo(Qwen2):
    architecture = "MiMoForCausalLM"
    model_type = "mimo"

    def read_config(self, raw: dict[str, Any]) -> Any:
        """Its own config class is code in its folder, which is never run. That extends Qwen2's."""
        return super().read_config(raw | {"model_type": "qwen2"})

    def read_spec(self, source: Source, config: Any) -> ModelSpec:
        spec = super().read_spec(source, config)
        numbers = range(getattr(config, "num_nextn_predict_layers", 0))
        prefixes = tuple(f"model.mtp_layers.{number}." for number in numbers)
        return replace(spec, mtp_prefixes=prefixes, mtp_layer=spec.layers[-1])

    def load_mtp(self, loader: ShardLoader, name: str, mixer: GqaSpec, mlp: DenseSpec) -> MtpLayer:
        return MtpLayer(
            token_norm=loader.norm(f"{name}.token_layernorm"),
            state_norm=loader.norm(f"{name}.hidden_layernorm"),
            projection=loader.replicated(f"{name}.input_proj", 2 * loader.spec.hidden_size),
            layer=self.load_layer(loader, name, mixer, mlp),
            final_norm=loader.norm(f"{name}.final_layernorm"),
            state_first=True,
            reads_normed=False,
        )
