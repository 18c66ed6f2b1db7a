"""What a model family must say, and the defaults that suit most."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from specray.models.base import Model
from specray.models.config_fields import read_max_positions
from specray.models.decoder import Decoder
from specray.models.layer import Layer, MtpLayer
from specray.models.schemes import read_scheme
from specray.models.sharding import ShardLoader
from specray.models.specs.model import LayerSpec, ModelSpec, Source


class Family(ABC):
    """The `read_` methods run once, before any worker starts, and refuse what cannot be served.

    The `load_` methods run on every rank. They get the spec, and never see the config.
    """

    architecture: str  # as config.json names it
    model_type: str
    wrappers: tuple[str, ...] = ()  # architectures that add vision or audio towers to it

    def read_config(self, raw: dict[str, Any]) -> Any:
        """transformers' config for the content of config.json, which fills in the defaults."""
        from transformers import AutoConfig  # workers must run without it

        return AutoConfig.for_model(**raw)

    def read_spec(self, source: Source, config: Any) -> ModelSpec:
        quantization = getattr(config, "quantization_config", None)
        return ModelSpec(
            name=source.name,
            revision=source.revision,
            family=self.model_type,
            num_embeddings=config.vocab_size,
            vocab_size=config.vocab_size,
            hidden_size=config.hidden_size,
            num_heads=config.num_attention_heads,
            layers=tuple(self.read_layers(config)),
            max_positions=self.read_max_positions(config),
            eps=config.rms_norm_eps,
            tied_embeddings=config.tie_word_embeddings,
            scheme=read_scheme(quantization) if quantization else None,
        )

    def read_max_positions(self, config: Any) -> int:
        return read_max_positions(config)

    @abstractmethod
    def read_layers(self, config: Any) -> Sequence[LayerSpec]: ...

    def load_model(self, loader: ShardLoader) -> Model:
        embedding, lm_head = loader.embedding_and_lm_head()
        layers = [
            self.load_layer(loader, f"model.layers.{index}", layer.mixer, layer.mlp)
            for index, layer in enumerate(loader.spec.layers)
        ]
        return Decoder(loader, embedding, layers, loader.norm("model.norm"), lm_head)

    @abstractmethod
    def load_layer(self, loader: ShardLoader, name: str, mixer: Any, mlp: Any) -> Layer:
        """`mixer` and `mlp` are the specs from `read_layers`."""

    def load_mtp(self, loader: ShardLoader, name: str, mixer: Any, mlp: Any) -> MtpLayer:
        """Only for a family whose `read_spec` sets `mtp_prefixes` and `mtp_layer`."""
        raise NotImplementedError(f"{self.architecture} has no MTP layers")
