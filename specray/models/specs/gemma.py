"""What Gemma adds to a model's spec."""

from dataclasses import dataclass

from specray.models.specs.model import ModelSpec


@dataclass(frozen=True)
class GemmaSpec(ModelSpec):
    logit_cap: float = 0.0  # if not 0, a logit x becomes logit_cap * tanh(x / logit_cap)
    per_layer_size: int = 0  # of the embedding that each layer has for a token; 0 for none
    num_per_layer_embeddings: int = 0  # rows in the checkpoint, padding included

    @property
    def num_parameters(self) -> int:
        """A layer's embeddings come with three projections between their size and the hidden."""
        per_layer = self.per_layer_size * (self.vocab_size + 3 * self.hidden_size)
        return super().num_parameters + self.num_layers * per_layer
