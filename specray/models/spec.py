"""What a config says about a model, as plain data.

The Router unpickles these, and must import neither torch nor transformers to do so. That is why
the specs of mixers and MLPs are here, and not beside their code.
"""

from dataclasses import dataclass, field
from typing import Protocol


@dataclass(frozen=True)
class Source:
    name: str  # a hub name or a folder
    revision: str | None  # the hub's commit, so that every node loads the same one

    @property
    def identity(self) -> str:
        return f"{self.name}@{self.revision}"


@dataclass(frozen=True)
class Scheme:
    """How a checkpoint's weights have been quantized."""

    format: str  # the widest, if there are several
    tiles: tuple[tuple[int, int], ...]  # the outputs and inputs that share a scale; 0 for all


class PartSpec(Protocol):
    """The spec of a mixer or of an MLP."""

    def count_parameters(self, hidden_size: int) -> int:
        """Only those of its matrices. Norms, biases and routers are too small to matter."""


@dataclass(frozen=True)
class RopeSpec:
    frequencies: tuple[float, ...] = field(repr=False)  # may cover only an attention head's start
    scale: float = 1.0  # of the cosines and sines


@dataclass(frozen=True)
class GqaSpec:
    """Grouped-query attention."""

    num_heads: int
    num_kv_heads: int
    head_dim: int
    rope: RopeSpec
    window: int = 0  # a token attends to this many positions, its own included; 0 for all
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: bool = False  # for families whose config decides this
    input_size: int | None = None  # if it is not the hidden size
    first_position: int = 0  # no token attends to those before it

    def count_parameters(self, hidden_size: int) -> int:
        qkv = (self.num_heads + 2 * self.num_kv_heads) * (self.input_size or hidden_size)
        return (qkv + self.num_heads * hidden_size) * self.head_dim


@dataclass(frozen=True)
class DenseSpec:
    """A gated MLP."""

    intermediate_size: int
    bias: bool = False

    def count_parameters(self, hidden_size: int) -> int:
        return 3 * self.intermediate_size * hidden_size


@dataclass(frozen=True)
class MoeSpec:
    """A mixture of experts."""

    num_experts: int
    top_k: int  # experts for each token
    intermediate_size: int  # of one expert
    renormalize: bool  # whether a token's weights are made to add up to 1, before `scale`
    shared: DenseSpec | None = None  # an MLP that every token passes as well
    scale: float = 1.0
    num_groups: int = 1
    top_k_groups: int = 1  # a token's experts all come from this many groups

    def count_parameters(self, hidden_size: int) -> int:
        shared = self.shared.count_parameters(hidden_size) if self.shared else 0
        return 3 * self.num_experts * self.intermediate_size * hidden_size + shared


@dataclass(frozen=True)
class LayerSpec:
    mixer: PartSpec
    mlp: PartSpec

    def count_parameters(self, hidden_size: int) -> int:
        return self.mixer.count_parameters(hidden_size) + self.mlp.count_parameters(hidden_size)


@dataclass(frozen=True)
class ModelSpec(Source):
    family: str  # a key of `FAMILIES`
    num_embeddings: int  # rows in the checkpoint, padding included
    vocab_size: int  # rows that are loaded: those that stand for a token
    hidden_size: int
    num_heads: int  # attention heads; there can be no more ranks than these
    layers: tuple[LayerSpec, ...] = field(repr=False)
    max_positions: int
    eps: float  # of the norms
    tied_embeddings: bool = False
    scheme: Scheme | None = None
    mtp_prefixes: tuple[str, ...] = ()  # where the checkpoint stores its MTP layers
    mtp_layer: LayerSpec | None = None  # what those layers are like
    eos_ids: tuple[int, ...] = ()

    @property
    def num_layers(self) -> int:
        return len(self.layers)

    @property
    def lm_head_name(self) -> str:
        return "model.embed_tokens" if self.tied_embeddings else "lm_head"

    @property
    def num_parameters(self) -> int:
        """Only those of its matrices, and not those of its MTP layers."""
        vocabulary = self.vocab_size * self.hidden_size * (1 if self.tied_embeddings else 2)
        return vocabulary + sum(layer.count_parameters(self.hidden_size) for layer in self.layers)


@dataclass(frozen=True)
class HeadSpec(Source):
    """A drafting head."""

    model: ModelSpec  # read from the head's own config if that describes a layer; else the target's
    num_parameters: int

    @property
    def max_depth(self) -> int | None:
        """The longest draft that it can make, if there is a limit."""
        return None


@dataclass(frozen=True)
class MedusaSpec(HeadSpec):
    num_medusa_heads: int  # one for each position of a draft
    num_blocks: int  # residual blocks in each of them

    @property
    def max_depth(self) -> int:
        return self.num_medusa_heads


@dataclass(frozen=True)
class EagleSpec(HeadSpec):
    layer_name: str
    draft_vocab_size: int
    taps: tuple[int, ...]  # the target's layers whose inputs it reads
    # These have the names that speculators' configs give them.
    norm_before_residual: bool = False  # the layer's residual is its normed input
    fc_norm: bool = False  # each tap is normed before `fc`
    norm_before_fc: bool = False  # the concatenated taps are normed before `fc`
    norm_output: bool = False  # the next pass reads the state after the final norm


@dataclass(frozen=True)
class MtpSpec(HeadSpec):
    pass
